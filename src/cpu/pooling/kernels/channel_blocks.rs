//! Register blocking across channels.

/// Runs `$body` for blocks of `$n` vectors of channels from `$first` on, as many at a time as the
/// registers allow if each needs `$sums` vectors of sums. If the channels are not whole vectors, the
/// last overlaps the one before.
macro_rules! channel_blocks {
    ($S:ident, $channels:expr, sums: $sums:expr, |$n:ident, $first:ident| $body:expr) => {{
        let channels = $channels;
        let mut done = 0;
        if const { $S::SUM_VECTORS >= 16 * $sums } {
            while channels - done >= 16 * $S::LANES {
                const $n: usize = 16;
                let $first = done;
                $body;
                done += $n * $S::LANES;
            }
        }
        while $S::LANES > 1 && channels - done >= 8 * $S::LANES {
            const $n: usize = 8;
            let $first = done;
            $body;
            done += $n * $S::LANES;
        }
        while channels - done >= 4 * $S::LANES {
            const $n: usize = 4;
            let $first = done;
            $body;
            done += $n * $S::LANES;
        }
        while done < channels {
            const $n: usize = 1;
            let $first = done.min(channels - $S::LANES);
            $body;
            done += $S::LANES;
        }
    }};
}
pub(super) use channel_blocks;

/// Runs `$body` with `$l` as lanes and `$n` of them, for blocks that cover each channel once, from
/// `$first` on. Whole vectors are taken if channels are `$adjacent`, and the rest up to three at a time.
macro_rules! exact_blocks {
    ($s:ident: $S:ident, $adjacent:expr, $channels:expr, |$l:ident, $n:ident, $first:ident| $body:expr) => {{
        let channels = $channels;
        let mut $first = 0;
        if $adjacent {
            let $l = $s;
            while channels - $first >= 4 * $S::LANES {
                const $n: usize = 4;
                $body;
                $first += $n * $S::LANES;
            }
            while channels - $first >= $S::LANES {
                const $n: usize = 1;
                $body;
                $first += $S::LANES;
            }
        }
        let $l = Scalar($s);
        while channels - $first >= 3 {
            const $n: usize = 3;
            $body;
            $first += $n;
        }
        while channels > $first {
            const $n: usize = 1;
            $body;
            $first += $n;
        }
    }};
}
pub(super) use exact_blocks;
