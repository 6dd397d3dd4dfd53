// ROIAlign on rotated boxes, in Caffe2's order of operations.
#include "engines/inseparable.cuh"
#include "operators/roi_align.cuh"

constexpr double PI = 3.141592653589793;

// sincos() needs a stack frame for its argument reduction of huge angles. This uses a two-term
// Cody-Waite reduction instead, which is accurate up to about 10^15 quarter turns.
DEVICE void sine_and_cosine(double angle, double& sine, double& cosine) {
  constexpr double REST_OF_HALF_PI = 6.123233995736766e-17;
  const double turns = rint(angle * (2 / PI));
  const double rest = fma(-turns, REST_OF_HALF_PI, fma(-turns, PI / 2, angle));
  double s;
  double c;
  sincospi(rest * (1 / PI), &s, &c);
  const int quadrant = int(turns - 4 * floor(turns / 4));
  sine = (quadrant % 2 ? c : s) * (quadrant >= 2 ? -1 : 1);
  cosine = (quadrant % 2 ? s : c) * (quadrant == 1 || quadrant == 2 ? -1 : 1);
}

template <class Real>
struct Rotated : RoiAlign<Real> {
  using Base = RoiAlign<Real>;
  static constexpr bool IS_GRID = false;
  static constexpr bool TAKES_MAX = false;

  struct Box : Base::Box {
    Rotation<Real> rotation;
  };

  static DEVICE Box box(const RoiAlignArgs& args, i64 row) {
    Box box = {};
    Real scaled[4];
    if (!Base::read(args, row, 5, box, scaled)) return box;
    const Real degrees = load_any<Real>(args.rois, row, int(args.rois.size[1]) - 1);
    const Real radians = Real(double(degrees) * PI / 180);
    // True for NaN and for an infinity. Only an f64 can overflow on the way to radians, so in f32
    // a caller that has no use for the rotation does no f64 arithmetic.
    const Real angle = sizeof(Real) == 8 ? radians : degrees;
    if (angle - angle != 0) {
      box.mark_invalid();
      return box;
    }
    double sine;
    double cosine;
    sine_and_cosine(radians, sine, cosine);
    const Real shift = Base::shift(args);
    box.rotation = {scaled[1] - shift, scaled[0] - shift, Real(cosine), Real(sine)};
    box.x = Base::side(args, 0, scaled[2]);
    box.y = Base::side(args, 0, scaled[3]);
    box.x.start = -box.x.length * Real(0.5);
    box.y.start = -box.y.length * Real(0.5);
    return box;
  }

  static DEVICE u32 rows_on_image(const RoiAlignArgs& args, i64 image, i64 first, int count) {
    return rows_naming(args.rois, 5, image, first, count);
  }

  // At any angle, no sample is further from the center than the corners are.
  static DEVICE bool reaches(const RoiAlignArgs&, const Box& box, const Region& region) {
    const Real radius = sqrt(box.y.start * box.y.start + box.x.start * box.x.start);
    const auto along = [&](Real center, Span pixels) {
      return reaches_along(center - radius, center + radius, pixels);
    };
    return along(box.rotation.center_y, region.rows) &&
           along(box.rotation.center_x, region.columns);
  }

  static DEVICE Bins bins_near(const RoiAlignArgs& args, const Box& box, const Region& tile) {
    const Walk<Rotated, Real> walk(args, box, tile.rows, tile.columns);
    return Base::bins_in(args, box, walk.projection(true), walk.projection(false), tile.phase);
  }

  // `bins_near` has compared the bin with the tile along the box's axes, and this along the map's.
  static DEVICE bool is_near(const RoiAlignArgs& args, const Box& box, Bin bin,
                             const Region& tile) {
    const Walk<Rotated, Real> walk(args, box, tile.rows, tile.columns);
    const auto ys = Base::samples(args, box, true, bin).extent();
    const auto xs = Base::samples(args, box, false, bin).extent();
    const Rotation<Real>& by = box.rotation;
    return ys.combined(by.cos, xs, -by.sin).overlaps(walk.ys) &&
           ys.combined(by.sin, xs, by.cos).overlaps(walk.xs);
  }

  static DEVICE Rotation<Real> rotation(const Box& box) { return box.rotation; }
};

template <class T>
DEVICE void rotated_gather(const RoiAlignArgs& args) {
  gather_points<Rotated<RealFor<T>>, T>(args);
}

template <class T>
DEVICE void rotated_scatter(const RoiAlignArgs& args) {
  using Op = Rotated<RealFor<T>>;
  scatter<ByChannels, Op, T, PointWeights<Op, RealFor<T>>>(args);
}
