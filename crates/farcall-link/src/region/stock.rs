//! One worker's files: how many it may have, and which it keeps for reuse. Time is counted in trims.

use std::collections::VecDeque;

use super::file::{File, fits};
use super::room;

/// Files that a worker may have open, if that is no more than a quarter of its descriptors.
const MOST_FILES: u64 = 512;
/// Smaller regions get only half of them, so that there are some for those whose copies would cost most.
const LARGE: usize = 8 << 20;
/// The most trims that a file outlasts unused.
const LONGEST_PATIENCE: u64 = 300;
/// How many closed files are remembered.
const REMEMBERED: usize = 16;

/// How a program uses files of one size. A file normally outlasts one trim. But a training loop comes back for it at
/// each step, so once that has twice been too late, it outlasts two such steps.
#[derive(Clone, Copy, Default)]
pub(super) struct Rhythm {
    misses: u32,
    /// Trims between the last release and the miss that followed.
    gap: u64,
}

impl Rhythm {
    fn patience(self) -> u64 {
        if self.misses < 2 { 1 } else { LONGEST_PATIENCE.min(2 * self.gap) }
    }
}

#[derive(Default)]
pub(super) struct Stock {
    /// Each with when it was released, oldest first.
    spare: Vec<(File, u64)>,
    /// The capacity, rhythm and time of release of those that have been closed, newest first.
    closed: VecDeque<(usize, Rhythm, u64)>,
    in_use: u64,
    trims: u64,
    has_ended: bool,
}

impl Stock {
    /// A file for `size` bytes, if there can be one.
    pub fn take(&mut self, size: usize) -> Option<File> {
        let reusable = self.spare.iter_mut().position(|(file, _)| fits(file.capacity(), size) && file.renew());
        let file = reusable.map(|index| self.spare.remove(index).0).or_else(|| self.create(size))?;
        self.in_use += 1;
        Some(file)
    }

    fn create(&mut self, size: usize) -> Option<File> {
        let most = MOST_FILES.min(room::descriptor_limit() / 4) / if size < LARGE { 2 } else { 1 };
        if self.in_use >= most {
            return None;
        }
        let excess = (self.in_use as usize + self.spare.len() + 1).saturating_sub(most as usize);
        self.spare.drain(..excess);
        let mut file = File::new(size).ok().or_else(|| self.close_spares().then(|| File::new(size).ok())?)?;

        let missed = self.closed.iter().position(|(capacity, ..)| fits(*capacity, size));
        if let Some((_, rhythm, released)) = missed.and_then(|index| self.closed.remove(index))
            && self.trims - released <= LONGEST_PATIENCE
        {
            file.rhythm = Rhythm { misses: rhythm.misses + 1, gap: self.trims - released };
        }
        Some(file)
    }

    pub fn take_back(&mut self, file: File) {
        self.in_use -= 1;
        if !self.has_ended && !file.has_failed() {
            self.spare.push((file, self.trims));
        }
    }

    pub fn spare_bytes(&self) -> usize {
        self.spare.iter().map(|(file, _)| file.capacity()).sum()
    }

    /// Gives the files that have not been needed for too long, for the caller to close.
    pub fn trim(&mut self) -> Vec<File> {
        self.trims += 1;
        let is_overdue = |(file, released): &mut (File, u64)| self.trims - *released > file.rhythm.patience();
        let overdue: Vec<_> = self.spare.extract_if(.., is_overdue).collect();
        for (file, released) in &overdue {
            self.closed.push_front((file.capacity(), file.rhythm, *released));
        }
        self.closed.truncate(REMEMBERED);
        overdue.into_iter().map(|(file, _)| file).collect()
    }

    /// Returns whether there were any.
    pub fn close_spares(&mut self) -> bool {
        !std::mem::take(&mut self.spare).is_empty()
    }

    /// Keeps no file from now on.
    pub fn end(&mut self) {
        self.has_ended = true;
        self.spare.clear();
    }
}
