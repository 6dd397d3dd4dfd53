"""What `mobula.op.load("ROIAlign", path=roikit.mobula.op_path())` runs."""

import roikit.mobula

roikit.mobula.load()
