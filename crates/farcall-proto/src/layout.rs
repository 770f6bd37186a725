//! Decides which bytes of a message's tensors travel.
//!
//! 1. A view keeps its strides while its span is at most 1.1 times its visible bytes plus 4 KiB.
//! 2. Otherwise only its elements travel, in the same dimension order. Expanded dimensions stay so.
//! 3. Views that share an element share a block, whatever that costs. The exception is a view that
//!    no common block could hold aligned, which takes a buffer read at an odd byte offset.

use smallvec::{SmallVec, smallvec};

use crate::tensor::{Dims, span};

/// Past this many runs, views whose spans cross are taken to share elements without looking.
const MOST_RUNS_COMPARED: u64 = 1 << 22;
/// Memory is mapped in whole multiples of this.
const PAGE: u64 = 4096;

/// A tensor as it lies in the sender's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    /// Views can overlap only within one address space.
    pub space: u64,
    /// The address of the first element.
    pub start: u64,
    /// Bytes in one element.
    pub item_size: u64,
    /// The size of each dimension.
    pub shape: Dims,
    /// The step of each dimension, in elements.
    pub strides: Dims,
}

impl View {
    fn end(&self) -> u64 {
        self.start + span(&self.shape, &self.strides, self.item_size).expect("a view in memory has a finite span")
    }

    fn visible(&self) -> u64 {
        let distinct = self.shape.iter().zip(&self.strides).filter(|&(&extent, &stride)| stride != 0 || extent == 0);
        distinct.fold(self.item_size, |bytes, (extent, _)| bytes.saturating_mul(*extent))
    }

    /// The last address at or before `address` that is a whole number of elements before this view.
    fn align(&self, address: u64) -> u64 {
        self.start.wrapping_sub(self.start.saturating_sub(address).next_multiple_of(self.item_size))
    }

    /// Whether one block can hold this view and `widest` aligned, with no padding from an unmapped page.
    fn aligns_with(&self, widest: &Self) -> bool {
        self.start.abs_diff(widest.start).is_multiple_of(self.item_size)
            && (self.start >= widest.start || widest.align(self.start) / PAGE == self.start / PAGE)
    }

    /// The view's elements as runs, and the strides that they have once packed together.
    fn pack(&self) -> (Runs, Dims) {
        let mut order: SmallVec<[usize; 4]> = (0..self.shape.len()).rev().collect();
        order.sort_by_key(|&dim| self.strides[dim]);
        let mut runs = Runs { length: self.item_size, steps: SmallVec::new() };
        let (mut strides, mut packed): (Dims, u64) = (smallvec![0; self.shape.len()], 1);
        for dim in order.into_iter().filter(|&dim| self.strides[dim] != 0) {
            let (extent, step) = (self.shape[dim], self.strides[dim].saturating_mul(self.item_size));
            strides[dim] = packed;
            packed *= extent;
            if runs.steps.is_empty() && step == runs.length {
                runs.length *= extent;
            } else if extent > 1 {
                runs.steps.push((extent, step));
            }
        }
        (runs, strides)
    }
}

/// Equal stretches of memory at regular steps, read in order as one sequence of bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Runs {
    /// Bytes in each run.
    pub length: u64,
    /// The count and the step in bytes of each dimension, fastest first.
    pub steps: SmallVec<[(u64, u64); 2]>,
}

impl Runs {
    /// A single run.
    pub fn contiguous(length: u64) -> Self {
        Self { length, steps: SmallVec::new() }
    }

    /// How many runs there are.
    pub fn count(&self) -> u64 {
        self.steps.iter().map(|(count, _)| count).product()
    }

    /// Bytes in all runs.
    pub fn size(&self) -> u64 {
        self.length * self.count()
    }

    /// How far run number `index` lies from the first.
    pub fn offset(&self, mut index: u64) -> u64 {
        let mut offset = 0;
        for &(count, step) in &self.steps {
            offset += index % count * step;
            index /= count;
        }
        offset
    }
}

/// Memory that travels as one piece.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    /// One of the views that lie in the block.
    pub view: usize,
    /// The address of the first run.
    pub start: u64,
    /// The bytes to send. More than one run means exactly the elements of `view`.
    pub runs: Runs,
}

/// Where a view lies on arrival.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// The index of its block.
    pub block: u32,
    /// Its first element's distance from the block's start, in bytes.
    pub offset: u64,
    /// Its strides there.
    pub strides: Dims,
}

/// The blocks of a message, and a placement for each view.
#[derive(Debug, Default)]
pub struct Plan {
    /// What to send.
    pub blocks: Vec<Block>,
    /// One for each view, in order.
    pub placements: Vec<Placement>,
}

/// Plans the transfer of `views`.
pub fn plan(views: &[View]) -> Plan {
    let mut plan =
        Plan { blocks: Vec::with_capacity(views.len()), placements: vec![Placement::default(); views.len()] };
    let mut order: SmallVec<[usize; 8]> = (0..views.len()).collect();
    order.sort_unstable_by(|&a, &b| {
        let (a, b) = (&views[a], &views[b]);
        let place = |view: &View| (view.shape.contains(&0), view.space, view.start);
        let form = || (a.item_size, &a.shape, &a.strides).cmp(&(b.item_size, &b.shape, &b.strides));
        place(a).cmp(&place(b)).then_with(form)
    });
    let mut rest = order.as_slice();
    while let Some(&first) = rest.first() {
        let (mut count, mut end) = (1, views[first].end());
        while let Some(next) = rest.get(count).map(|&index| &views[index])
            && next.space == views[first].space
            && next.start < end
            && next.visible() != 0
        {
            (count, end) = (count + 1, end.max(next.end()));
        }
        let crossing;
        (crossing, rest) = rest.split_at(count);
        if all_same(views, crossing) || is_dense(views, crossing) {
            plan.place(views, crossing);
        } else {
            sharing(views, crossing).iter().for_each(|group| plan.place(views, group));
        }
    }
    plan
}

/// `group` is in order of address, with equal views side by side.
fn extent(views: &[View], group: &[usize]) -> (u64, u64) {
    (views[group[0]].start, group.iter().fold(0, |end, &index| end.max(views[index].end())))
}

fn all_same(views: &[View], group: &[usize]) -> bool {
    group[1..].iter().all(|&index| views[index] == views[group[0]])
}

fn is_dense(views: &[View], group: &[usize]) -> bool {
    let (start, end) = extent(views, group);
    let distinct = group.chunk_by(|&a, &b| views[a] == views[b]);
    let visible = distinct.fold(0, |sum: u64, same| sum.saturating_add(views[same[0]].visible()));
    end - start <= visible.saturating_add(visible / 10 + 4096)
}

/// Splits views whose spans cross into the groups that really share bytes.
fn sharing(views: &[View], crossing: &[usize]) -> Vec<Vec<usize>> {
    let all_runs: Vec<Runs> = crossing.iter().map(|&index| views[index].pack().0).collect();
    if all_runs.iter().map(Runs::count).fold(0, u64::saturating_add) > MOST_RUNS_COMPARED {
        return vec![crossing.to_vec()];
    }
    let mut stretches = Vec::new();
    for (member, runs) in all_runs.iter().enumerate() {
        stretches.extend((0..runs.count()).map(|run| (views[crossing[member]].start + runs.offset(run), member)));
    }
    stretches.sort_unstable();
    let mut parents: Vec<usize> = (0..crossing.len()).collect();
    let root = |parents: &mut [usize], mut member: usize| {
        while parents[member] != member {
            parents[member] = parents[parents[member]];
            member = parents[member];
        }
        member
    };
    let (mut reach, mut previous) = (0, 0);
    for (start, member) in stretches {
        if start < reach {
            let joined = root(&mut parents, member);
            parents[joined] = root(&mut parents, previous);
        }
        (reach, previous) = (reach.max(start + all_runs[member].length), member);
    }
    let mut groups = vec![Vec::new(); crossing.len()];
    (0..crossing.len()).for_each(|member| groups[root(&mut parents, member)].push(crossing[member]));
    groups.retain(|group| !group.is_empty());
    groups
}

impl Plan {
    fn place(&mut self, views: &[View], group: &[usize]) {
        let (block, view) = (self.blocks.len() as u32, group[0]);
        if all_same(views, group) && !is_dense(views, &group[..1]) {
            let (runs, strides) = views[view].pack();
            group
                .iter()
                .for_each(|&index| self.placements[index] = Placement { block, offset: 0, strides: strides.clone() });
            self.blocks.push(Block { view, start: views[view].start, runs });
            return;
        }
        let widest = group.iter().map(|&index| &views[index]).max_by_key(|view| view.item_size).unwrap_or(&views[view]);
        let aligns = |index: &usize| views[*index].aligns_with(widest);
        if !group.iter().all(aligns) {
            let (aligned, others): (Vec<usize>, Vec<usize>) = group.iter().copied().partition(aligns);
            self.place(views, &aligned);
            return self.place(views, &others);
        }
        let (lowest, end) = extent(views, group);
        // The block starts a whole number of the widest elements before them, so all arrive aligned.
        let start = widest.align(lowest);
        for &index in group {
            let View { start: first, strides, .. } = &views[index];
            self.placements[index] = Placement { block, offset: first - start, strides: strides.clone() };
        }
        self.blocks.push(Block { view, start, runs: Runs::contiguous(end - start) });
    }
}
