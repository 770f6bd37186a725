//! The table behind both the transports and the channels.

use std::cmp::Reverse;
use std::sync::Arc;

use farcall_proto::card::Offer;
use farcall_proto::negotiate;

/// What transports and channels have in common.
pub trait Plugin: Send + Sync + 'static {
    /// The name under which both workers know it.
    fn name(&self) -> &str;

    /// Higher is better. Two workers prefer the one whose priorities sum highest.
    fn priority(&self) -> i32;

    /// Whether it works only between workers on one host.
    fn same_host_only(&self) -> bool {
        false
    }
}

/// A registry was given a name that it cannot use.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RegistryError {
    /// The name is taken.
    #[error("{0:?} is already registered")]
    Duplicate(String),
    /// Nothing has the name.
    #[error("unknown name {0:?}; the known ones are {1}")]
    Unknown(String, String),
}

/// Names from elsewhere, each with the entries that it stands for here, best first. Those that are not registered
/// are skipped.
type Aliases = &'static [(&'static str, &'static [&'static str])];

/// Transports or channels, by name.
pub struct Registry<T: ?Sized> {
    entries: Vec<(i32, Arc<T>)>,
    aliases: Aliases,
}

impl<T: ?Sized> Clone for Registry<T> {
    fn clone(&self) -> Self {
        Self { entries: self.entries.clone(), aliases: self.aliases }
    }
}

impl<T: Plugin + ?Sized> Registry<T> {
    pub(crate) fn new(aliases: Aliases) -> Self {
        Self { entries: Vec::new(), aliases }
    }

    /// Adds an entry under its own name and priority.
    pub fn register(&mut self, entry: Arc<T>) -> Result<(), RegistryError> {
        if self.get(entry.name()).is_some() {
            return Err(RegistryError::Duplicate(entry.name().to_owned()));
        }
        self.entries.push((entry.priority(), entry));
        self.entries.sort_by_key(|(priority, _)| Reverse(*priority));
        Ok(())
    }

    /// The entry with this name.
    pub fn get(&self, name: &str) -> Option<&Arc<T>> {
        self.iter().find(|entry| entry.name() == name)
    }

    /// Every entry, best first.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<T>> {
        self.entries.iter().map(|(_, entry)| entry)
    }

    /// Drops the entries for which `keep` is false.
    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        self.entries.retain(|(_, entry)| keep(entry));
    }

    /// Keeps only the entries named, and prefers them in that order.
    pub fn select(&mut self, names: &[impl AsRef<str>]) -> Result<(), RegistryError> {
        let mut chosen: Vec<(i32, Arc<T>)> = Vec::new();
        for name in names.iter().map(AsRef::as_ref) {
            for entry in self.meant_by(name)? {
                if chosen.iter().all(|(_, other)| other.name() != entry.name()) {
                    // Steps this wide let an order that a user gave outweigh the other worker's defaults.
                    chosen.push((-(chosen.len() as i32).saturating_mul(1 << 16), entry.clone()));
                }
            }
        }
        self.entries = chosen;
        Ok(())
    }

    fn meant_by(&self, name: &str) -> Result<Vec<&Arc<T>>, RegistryError> {
        match (self.get(name), self.aliases.iter().find(|(alias, _)| *alias == name)) {
            (Some(entry), Some((_, meant))) if !meant.contains(&name) => Ok(vec![entry]),
            (Some(entry), None) => Ok(vec![entry]),
            (_, Some((_, meant))) => Ok(meant.iter().filter_map(|meant| self.get(meant)).collect()),
            (None, None) => {
                let aliases = self.aliases.iter().map(|(alias, _)| *alias).filter(|alias| self.get(alias).is_none());
                let known = self.iter().map(|entry| entry.name()).chain(aliases);
                Err(RegistryError::Unknown(name.to_owned(), known.collect::<Vec<_>>().join(", ")))
            }
        }
    }

    /// What to put on a worker's card.
    pub fn offers(&self) -> Vec<Offer> {
        self.entries
            .iter()
            .map(|(priority, entry)| Offer { name: entry.name().to_owned(), priority: *priority })
            .collect()
    }

    /// The entries that work with a peer that offers `theirs`, best first. The peer finds the same.
    pub fn shared_with(&self, theirs: &[Offer], same_host: bool) -> Vec<Arc<T>> {
        let ours = self.offers();
        let mut names = negotiate::common(&ours, theirs);
        // An entry that ties with its fallback goes ahead of it, whatever their names.
        for (_, meant) in self.aliases {
            let place = |name| names.iter().position(|other| *other == name);
            if let [better, fallback] = **meant
                && let (Some(from), Some(to)) = (place(better), place(fallback))
                && to < from
                && negotiate::score(&ours, theirs, better) == negotiate::score(&ours, theirs, fallback)
            {
                names[to..=from].rotate_right(1);
            }
        }
        let common = names.into_iter().filter_map(|name| self.get(name));
        common.filter(|entry| same_host || !entry.same_host_only()).cloned().collect()
    }
}
