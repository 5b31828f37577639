//! The encoder's choice, from a sample of a table's rows, of which bytes go to lanes and with which filters.
//!
//! Nothing here is part of the format: any plan decodes.

use super::ans::log2;
use super::stripe::{Filter, LANE};
use super::writer::Rows;
use super::{Cut, MAX_FOOT, MAX_HEAD};
use crate::input::u32_at;

/// Fewer rows than this do not repay the description of their planes.
const MIN_ROWS: usize = 16;
/// Rows of one length up to this are fields of a structure, never text.
const NARROW: usize = 24;
/// Consecutive rows sampled at each place, after one that only serves as a predecessor.
const RUN: usize = 8;
const MAX_SAMPLE: usize = 256;
/// Bits per row by which lanes may fall behind before the search for more of them stops.
const PATIENCE: f32 = 40.0;
/// Bits per row that a lane must gain to be chosen, because the whole text has more repeats than a sample shows.
const LANE_HANDICAP: f32 = 0.5;
const MATCH_BITS: f32 = 12.0;

#[derive(Default)]
pub(super) struct Plan {
    pub cut: Cut,
    pub filters: Vec<Filter>,
}

#[derive(Clone, Copy)]
enum End {
    Head,
    /// Of what the head leaves.
    Foot {
        head: usize,
    },
}

/// One sampled row, and where its bytes lie in [`Planner::text`].
struct Sampled {
    start: usize,
    len: usize,
}

#[derive(Default)]
pub(super) struct Planner {
    sample: Vec<Sampled>,
    /// The sampled rows, without those middles that no lane can reach.
    text: Vec<u8>,
    /// The bits that zstd might save if each byte of `text` went to the head, or to the foot.
    costs: Vec<[f32; 2]>,
    values: Vec<u32>,
}

impl Planner {
    pub fn plan(&mut self, rows: &Rows) -> Plan {
        let mut plan = Plan::default();
        if rows.count() < MIN_ROWS {
            return plan;
        }
        self.take_sample(rows);
        if let Some(width) = rows.width().filter(|&width| width <= NARROW) {
            plan.cut.head = width.next_multiple_of(LANE);
            for at in (0..width).step_by(LANE) {
                self.gather(End::Head, at);
                plan.filters.push(self.best_filter(rows.count()).0);
            }
            return plan;
        }
        self.estimate_text();
        // Short rows are padded to the lanes' width, and that must not multiply the table's size.
        let longest = self.sample.iter().map(|row| row.len).max().unwrap_or(0).next_multiple_of(LANE);
        let room = longest.min(rows.len() / rows.count() * 5 / 4 + LANE);
        plan.filters = self.choose_lanes(End::Head, room.min(MAX_HEAD), rows.count());
        let head = plan.filters.len() * LANE;
        let foot = self.choose_lanes(End::Foot { head }, (room - head).min(MAX_FOOT), rows.count());
        plan.cut = Cut { head, foot: foot.len() * LANE };
        plan.filters.extend(foot.iter().rev());
        plan
    }

    fn take_sample(&mut self, rows: &Rows) {
        self.sample.clear();
        self.text.clear();
        let runs = ((rows.count() / 32).clamp(48, MAX_SAMPLE) / RUN).min(rows.count() / (RUN + 1));
        let spacing = rows.count() / runs;
        for run in 0..runs {
            // Uneven steps keep the sample from falling into step with pages.
            let first = run * spacing + (run * 7919 + 1) % (spacing - RUN);
            for row in (first..=first + RUN).map(|row| rows.get(row)) {
                let (front, rest) = row.split_at(row.len().min(MAX_HEAD));
                let back = &rest[rest.len().saturating_sub(MAX_FOOT)..];
                self.sample.push(Sampled { start: self.text.len(), len: front.len() + back.len() });
                self.text.extend_from_slice(front);
                self.text.extend_from_slice(back);
            }
        }
    }

    /// Prices the sample with a rough imitation of zstd.
    fn estimate_text(&mut self) {
        let text = &self.text[..];
        self.costs.clear();
        let mut seen = [0u16; 4096];
        while self.costs.len() < text.len() {
            let at = self.costs.len();
            let slot = &mut seen[(u32_at(text, at).wrapping_mul(0x9e37_79b1) >> 20) as usize];
            let distance = usize::from((at as u16).wrapping_sub(std::mem::replace(slot, at as u16)));
            let len = text[at..].iter().zip(&text[at - distance..]).take_while(|(a, b)| a == b).count();
            if distance > 0 && len >= 5 {
                // A match costs the same until its last byte is gone.
                self.costs.push([0.0, MATCH_BITS]);
                self.costs.resize(at + len - 1, [0.0; 2]);
                self.costs.push([MATCH_BITS, 0.0]);
            } else {
                self.costs.push([literal_bits(text[at.saturating_sub(1)], text[at]); 2]);
            }
        }
    }

    /// The lanes, counted from one end of the rows, that gain most over leaving their bytes to zstd.
    fn choose_lanes(&mut self, end: End, room: usize, rows: usize) -> Vec<Filter> {
        let (mut filters, mut gain, mut best) = (Vec::new(), 0.0, (0.0, 0));
        while (filters.len() + 1) * LANE <= room && gain > best.0 - PATIENCE {
            let as_text = self.gather(end, filters.len() * LANE);
            let (filter, as_lane) = self.best_filter(rows);
            filters.push(filter);
            gain += as_text - as_lane - LANE_HANDICAP;
            if gain > best.0 {
                best = (gain, filters.len());
            }
        }
        filters.truncate(best.1);
        filters
    }

    /// Collects the sample's lane `at` bytes from `end`, and returns its cost as text in bits per row.
    fn gather(&mut self, end: End, at: usize) -> f32 {
        self.values.clear();
        let mut cost = 0.0;
        for row in &self.sample {
            let (from, to, side) = match end {
                End::Head => (at.min(row.len), (at + LANE).min(row.len), 0),
                End::Foot { head } => {
                    let before_end =
                        |distance: usize| row.len.saturating_sub(distance).max(head.min(row.len));
                    (before_end(at + LANE), before_end(at), 1)
                }
            };
            let range = row.start + from..row.start + to;
            let padding = side * (LANE - range.len());
            cost +=
                self.costs.get(range.clone()).map_or(0.0, |costs| costs.iter().map(|cost| cost[side]).sum());
            let value = self.text[range].iter().rfold(0, |value, &byte| value << 8 | u32::from(byte));
            self.values.push(value.unbounded_shl(8 * padding as u32));
        }
        cost / self.sample.len() as f32
    }

    /// The filter that suits the gathered lane, and its cost in bits per row, in a table of `rows` rows.
    fn best_filter(&self, rows: usize) -> (Filter, f32) {
        if self.values.iter().all(|&value| value == self.values[0]) {
            return (Filter::None, 64.0 / rows as f32);
        }
        let sampled = self.values.len() / (RUN + 1) * RUN;
        // A sample understates entropy by about two bits for each distinct byte, which also has to be described.
        let novelty = 2.0 + 7.0 * sampled as f32 / rows as f32;
        let mut best = (Filter::None, f32::MAX);
        for filter in Filter::ALL {
            let mut counts = [[0u16; 256]; LANE];
            // Each plane's sum of `n log n` over its counts, and its distinct bytes.
            let (mut sums, mut distinct) = ([0.0; LANE], [0u16; LANE]);
            for pair in self.values.chunks_exact(RUN + 1).flat_map(|run| run.windows(2)) {
                for (plane, byte) in filter.apply(pair[0], pair[1]).to_le_bytes().into_iter().enumerate() {
                    let count = &mut counts[plane][usize::from(byte)];
                    sums[plane] += GROWTH[usize::from(*count) % MAX_SAMPLE];
                    distinct[plane] += u16::from(*count == 0);
                    *count += 1;
                }
            }
            let plane_cost = |plane: usize| {
                let entropy = log2(sampled as u32)
                    + (f32::from(distinct[plane]) * novelty - sums[plane]) / sampled as f32;
                entropy.min(8.0)
            };
            let handicap = if filter == Filter::None { 0.0 } else { 0.02 + 32.0 / rows as f32 };
            let cost = (0..LANE).map(plane_cost).sum::<f32>() + handicap;
            if cost < best.1 {
                best = (filter, cost);
            }
        }
        best
    }
}

fn literal_bits(before: u8, byte: u8) -> f32 {
    match byte {
        0 => 0.7,
        _ if byte.is_ascii_digit() || byte.is_ascii_hexdigit() && before.is_ascii_hexdigit() => 5.5,
        // Words that are new to a small sample will mostly have been seen in the whole table.
        _ if [before, byte].iter().all(|&byte| byte.is_ascii_alphabetic() || byte == b' ') => 1.0,
        _ => 8.75,
    }
}

/// How much `n log n` grows from `n` to `n + 1`.
static GROWTH: [f32; MAX_SAMPLE] = {
    let (mut growth, mut n) = ([0.0; MAX_SAMPLE], 1);
    while n < MAX_SAMPLE as u32 {
        growth[n as usize] = (n + 1) as f32 * log2(n + 1) - n as f32 * log2(n);
        n += 1;
    }
    growth
};
