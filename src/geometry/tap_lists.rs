//! From samples to lists of taps.
//!
//! A sample shares its weight between the two pixels around it, and samples that share a pixel are merged.
//! Most lists have only a few samples, and making them one by one would take longer than the sums of a few
//! channels do. So such lists wait in a queue, and are made together with vectors across the lists:
//!
//! ```text
//! for each sample, in the order of rising positions:
//!     for each list in the queue:              (no branches, so the compiler makes vectors of this)
//!         find the sample's two pixels, and take over what the sample before gave them
//! for each list: copy out the pixels that are left with a weight
//! ```
//!
//! A list for derivatives has more taps for each pixel. The first is its share in the bin's value, and the
//! others are that share's *slopes* by one or two variables. Some of them may be zero.

use std::array::from_fn;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::axis::{MAX_EXACT_SIZE, interpolate, split};
use super::samples::{Rate, Rule, Samples};
use super::taps::{Lists, Tap};
use crate::dtype::Real;
use crate::error::{Result, TryGrow};

/// The most lists in the queue, and the most samples in each.
const QUEUE: usize = 32;
const QUEUED_SAMPLES: usize = 8;
/// The queue is worked through in whole vectors of this many lists.
const LANES: usize = 4;

/// What some samples give to a pixel and to the next, with `K` taps for each.
#[derive(Clone, Copy)]
struct Shares<R, const K: usize> {
    pixel: u32,
    weights: [[R; K]; 2],
}

impl<R: Real, const K: usize> Shares<R, K> {
    /// Those of one sample, which is a `fraction` of the way to the next pixel unless it was clamped.
    #[inline(always)]
    fn new(rule: Rule, (pixel, fraction): (u32, Option<R>), weight: R, rates: [R; 2]) -> Self {
        let is_between = fraction.is_some();
        let fraction = fraction.unwrap_or(R::ZERO);
        let has_slope =
            is_between & (weight != R::ZERO) & (rule.slopes_on_a_pixel() | (fraction != R::ZERO));
        let mut weights = [[(R::ONE - fraction) * weight; K], [fraction * weight; K]];
        for k in 1..K {
            weights[1][k] = if has_slope { rates[k - 1] * weight } else { R::ZERO };
            weights[0][k] = -weights[1][k];
        }
        Self { pixel, weights }
    }

    /// Hands on to `next`, whose pixel is no lower, the weights of the pixels that both have.
    #[inline(always)]
    fn hand_on(&mut self, next: &mut Self) {
        let step = next.pixel.wrapping_sub(self.pixel);
        let only_if = |holds: bool, weight: R| if holds { weight } else { R::ZERO };
        for k in 0..K {
            let [low, high] = [self.weights[0][k], self.weights[1][k]];
            next.weights[0][k] += if step == 0 { low } else { only_if(step == 1, high) };
            next.weights[1][k] += only_if(step == 0, high);
            self.weights[0][k] = only_if(step != 0, low);
            self.weights[1][k] = only_if((step != 0) & (step != 1), high);
        }
    }

    /// Writes the taps of both pixels at `len`, and advances that past those with any weight. A branch on
    /// the weights would be mispredicted.
    #[inline(always)]
    fn write(&self, room: &mut [MaybeUninit<Tap<R>>], len: &mut usize) {
        for (index, weights) in [self.pixel, self.pixel + 1].into_iter().zip(self.weights) {
            let mut has_weight = false;
            for (tap, weight) in room[*len..*len + K].iter_mut().zip(weights) {
                tap.write(Tap { index, bin: 0, weight });
                has_weight |= weight != R::ZERO;
            }
            *len += K * usize::from(has_weight);
        }
    }
}

/// The [`Shares`] of one sample of each list in the queue, field by field.
#[derive(Clone, Copy, Default)]
struct QueuedShares<R> {
    pixels: [u32; QUEUE],
    weights: [[[R; QUEUE]; 2]; 3],
}

impl<R: Real> QueuedShares<R> {
    #[inline(always)]
    fn get<const K: usize>(&self, list: usize) -> Shares<R, K> {
        let weights = from_fn(|side| from_fn(|k| self.weights[k][side][list]));
        Shares { pixel: self.pixels[list], weights }
    }

    #[inline(always)]
    fn set<const K: usize>(&mut self, list: usize, shares: Shares<R, K>) {
        self.pixels[list] = shares.pixel;
        for k in 0..K {
            self.weights[k][0][list] = shares.weights[0][k];
            self.weights[k][1][list] = shares.weights[1][k];
        }
    }
}

/// The [`Samples`] of the lists that are yet to be made, field by field.
#[derive(Default)]
struct Queue<R> {
    len: usize,
    most_samples: u32,
    origins: [R; QUEUE],
    spans: [R; QUEUE],
    counts: [i32; QUEUE],
    sizes: [i32; QUEUE],
    /// For each variable, both fields of its [`Rate`].
    rates: [[[R; QUEUE]; 2]; 2],
}

/// One sample of one list in the queue.
struct QueuedSample<R> {
    /// Its distance from the origin, in spans.
    along: R,
    position: R,
    is_on_map: bool,
}

impl<R: Real> Queue<R> {
    /// A list's samples are taken in the order of rising positions. Once they are used up, the last is
    /// repeated as one that is off the map.
    #[inline(always)]
    fn sample(&self, rule: Rule, list: usize, turn: i32) -> QueuedSample<R> {
        let [count, span] = [R::of(self.counts[list]), self.spans[list]];
        let is_left = turn < self.counts[list];
        let rank = if is_left { R::of(turn) } else { count - R::ONE };
        let sample = if span < R::ZERO { count - R::ONE - rank } else { rank };
        let position = self.origins[list] + rule.distance(sample, span, count);
        let margin = R::of(rule.margin());
        let edge = R::of(self.sizes[list] - 1) + margin;
        let is_on_map = is_left & (position >= -margin) & (position <= edge);
        QueuedSample { along: rule.distance(sample, R::ONE, count), position, is_on_map }
    }

    /// Fills one of `shares` for each turn, such that no two have weight on the same pixel of a list.
    #[inline(always)]
    fn share_out<const K: usize>(&self, rule: Rule, shares: &mut [QueuedShares<R>]) {
        let lists = self.len.next_multiple_of(LANES).min(QUEUE);
        let mut on_map = [R::ZERO; QUEUE];
        for turn in 0..if rule == Rule::Deformable { shares.len() } else { 0 } {
            for (list, count) in on_map[..lists].iter_mut().enumerate() {
                let is_on_map = self.sample(rule, list, turn as i32).is_on_map;
                *count += if is_on_map { R::ONE } else { R::ZERO };
            }
        }
        for (turn, shares) in shares.iter_mut().enumerate() {
            for (list, &on_map) in on_map[..lists].iter().enumerate() {
                let QueuedSample { along, position, is_on_map } =
                    self.sample(rule, list, turn as i32);
                let weight = rule.weight(R::of(self.counts[list]), on_map);
                let weight = if is_on_map { weight } else { R::ZERO };
                let last = R::of(self.sizes[list] - 1);
                let (pixel, fraction) = split(position, last);
                let fraction = ((position > R::ZERO) & (position < last)).then_some(fraction);
                let rates = from_fn(|i| self.rates[i][0][list] + along * self.rates[i][1][list]);
                shares.set::<K>(list, Shares::new(rule, (pixel as u32, fraction), weight, rates));
            }
        }
        for turn in 1..shares.len() {
            let [earlier, later] = shares.get_disjoint_mut([turn - 1, turn]).expect("they differ");
            for list in 0..lists {
                let [mut first, mut second] = [earlier.get::<K>(list), later.get(list)];
                first.hand_on(&mut second);
                earlier.set(list, first);
                later.set(list, second);
            }
        }
    }
}

/// Lists of taps, which are numbered as they are added.
pub(crate) struct TapLists<R> {
    rule: Rule,
    /// That have slopes: 0, 1 or 2.
    variables: usize,
    taps: Vec<Tap<R>>,
    /// Where each list starts, and where the last ends.
    bounds: Vec<usize>,
    queue: Queue<R>,
    shares: Vec<QueuedShares<R>>,
}

impl<R: Real> TapLists<R> {
    pub fn new(rule: Rule, variables: usize) -> Result<Self> {
        let (mut bounds, mut shares) = (Vec::new(), Vec::new());
        bounds.try_push(0)?;
        shares.try_reserve(QUEUED_SAMPLES)?;
        Ok(Self { rule, variables, taps: Vec::new(), bounds, queue: Queue::default(), shares })
    }

    #[inline(always)]
    pub fn has_slopes(&self) -> bool {
        self.variables > 0
    }

    /// The number that the next list will have.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.bounds.len() - 1 + self.queue.len
    }

    /// Adds the list of these samples. `rates` are asked for only if it has slopes.
    #[inline(always)]
    pub fn push(
        &mut self,
        samples: Samples<R>,
        rates: impl FnOnce() -> [Rate<R>; 2],
    ) -> Result<()> {
        let Samples { origin, span, count, size } = samples;
        if count as usize > QUEUED_SAMPLES || !(1..=MAX_EXACT_SIZE).contains(&size) {
            return self.push_alone(samples, rates());
        }
        let queue = &mut self.queue;
        let list = queue.len % QUEUE;
        (queue.origins[list], queue.spans[list]) = (origin, span);
        (queue.counts[list], queue.sizes[list]) = (count as i32, size as i32);
        if self.variables > 0 {
            for (fields, rate) in queue.rates.iter_mut().zip(rates()) {
                (fields[0][list], fields[1][list]) = (rate.at_origin, rate.per_span);
            }
        }
        queue.most_samples = queue.most_samples.max(count);
        queue.len = list + 1;
        if queue.len == QUEUE { self.flush() } else { Ok(()) }
    }

    /// Adds a list of one tap, which has no slopes.
    #[cold]
    pub fn push_tap(&mut self, index: u32, weight: R) -> Result<()> {
        assert!(!self.has_slopes());
        self.flush()?;
        self.taps.try_push(Tap { index, bin: 0, weight })?;
        self.bounds.try_push(self.taps.len())
    }

    /// Makes the lists in the queue.
    #[inline(never)]
    pub fn flush(&mut self) -> Result<()> {
        match self.variables {
            _ if self.queue.len == 0 => Ok(()),
            0 => self.make_queued::<1>(),
            1 => self.make_queued::<2>(),
            _ => self.make_queued::<3>(),
        }
    }

    fn make_queued<const K: usize>(&mut self) -> Result<()> {
        let turns = self.queue.most_samples as usize;
        self.shares.resize(self.shares.len().max(turns), QueuedShares::default());
        let shares = &mut self.shares[..turns];
        // Each arm has its rule as a constant.
        match self.rule {
            Rule::RoiAlign => self.queue.share_out::<K>(Rule::RoiAlign, shares),
            Rule::Deformable => self.queue.share_out::<K>(Rule::Deformable, shares),
            Rule::Crop => self.queue.share_out::<K>(Rule::Crop, shares),
        }
        let lists = self.queue.len.min(QUEUE);
        self.taps.try_reserve(2 * K * turns * lists)?;
        let start = self.taps.len();
        let room = self.taps.spare_capacity_mut();
        let mut len = 0;
        self.bounds.try_extend((0..lists).map(|list| {
            shares.iter().for_each(|shares| shares.get::<K>(list).write(room, &mut len));
            start + len
        }))?;
        // SAFETY: a tap is written before `len` passes it.
        unsafe { self.taps.set_len(start + len) };
        (self.queue.len, self.queue.most_samples) = (0, 0);
        Ok(())
    }

    #[inline(never)]
    fn push_alone(&mut self, samples: Samples<R>, rates: [Rate<R>; 2]) -> Result<()> {
        self.flush()?;
        match self.variables {
            _ if samples.size == 0 => {}
            0 => self.make_alone::<1>(samples, rates)?,
            1 => self.make_alone::<2>(samples, rates)?,
            _ => self.make_alone::<3>(samples, rates)?,
        }
        self.bounds.try_push(self.taps.len())
    }

    /// Visits only the samples that are on the map, so that a box of any size takes a bounded time.
    fn make_alone<const K: usize>(
        &mut self,
        samples: Samples<R>,
        rates: [Rate<R>; 2],
    ) -> Result<()> {
        let Samples { origin, span, count, size } = samples;
        let rule = self.rule;
        let on_map = samples.on_map(rule);
        let weight = rule.weight(R::of(count), R::of(on_map.len() as u32));
        let mut rising = (0..on_map.len() as u32).map(|rank| {
            let sample = if span < R::ZERO { on_map.end - 1 - rank } else { on_map.start + rank };
            let distance = |span| rule.distance(R::of(sample), span, R::of(count));
            let rates = rates.map(|rate| rate.at_origin + distance(R::ONE) * rate.per_span);
            Shares::<R, K>::new(rule, interpolate(origin + distance(span), size), weight, rates)
        });
        let Some(mut open) = rising.next() else { return Ok(()) };
        self.taps.try_reserve(2 * K * on_map.len())?;
        let start = self.taps.len();
        let room = self.taps.spare_capacity_mut();
        let mut len = 0;
        for mut next in rising {
            open.hand_on(&mut next);
            std::mem::replace(&mut open, next).write(room, &mut len);
        }
        open.write(room, &mut len);
        // SAFETY: a tap is written before `len` passes it.
        unsafe { self.taps.set_len(start + len) };
        Ok(())
    }

    /// Some lists, which have been made.
    #[inline(always)]
    pub fn get(&self, lists: &Range<usize>) -> Lists<'_, R> {
        let bounds = &self.bounds[lists.start..=lists.end];
        Lists::new(bounds, &self.taps[bounds[0]..bounds[lists.len()]])
    }

    /// Gives the taps of some lists their places among those, and orders them by pixel and then by place.
    pub fn order_by_pixel(&mut self, lists: &Range<usize>) {
        for (bin, ends) in self.bounds[lists.start..=lists.end].windows(2).enumerate() {
            self.taps[ends[0]..ends[1]].iter_mut().for_each(|tap| tap.bin = bin as u32);
        }
        let all = &mut self.taps[self.bounds[lists.start]..self.bounds[lists.end]];
        all.sort_unstable_by_key(|tap| u64::from(tap.index) << 32 | u64::from(tap.bin));
    }

    /// Makes room, so that adding so many more lists, with so many taps, cannot fail. There is some to spare
    /// for a queue's samples, or as many in one list, before they are merged.
    pub fn reserve(&mut self, lists: usize, taps: usize) -> Result<()> {
        self.bounds.try_reserve(lists)?;
        let queued = 2 * (1 + self.variables) * QUEUED_SAMPLES * QUEUE;
        Ok(self.taps.try_reserve(taps.saturating_add(queued))?)
    }

    /// Forgets all the lists, and keeps the memory.
    pub fn clear(&mut self) {
        self.taps.clear();
        self.bounds.truncate(1);
        (self.queue.len, self.queue.most_samples) = (0, 0);
    }
}
