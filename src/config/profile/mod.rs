//! Profiles: how the threads inside one container are arranged. docs/profiles.md has the format.

mod catalog;
pub mod format;

use std::ops::RangeInclusive;

pub use catalog::{Catalog, DEFAULT_FOLDER, files_in};
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use super::input::words;
use crate::model::{
    container::Placement, millicores::Millicores, text::quoted, topology::Topology,
};

const MAX_HOT_THREADS: u32 = 1024;

words! {
    pub enum Class {
        Exclusive = "exclusive",
        Latency = "latency",
        Yield = "yield",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    pub class: Class,
    /// Globs. With none, any thread will do.
    pub names: Vec<String>,
    /// It takes only the profile's number of threads, the busiest first.
    pub hottest: bool,
}

impl Group {
    pub fn admits(&self) -> impl Fn(&str) -> bool + use<> {
        let globs: Vec<_> = self.names.iter().map(|glob| WildMatch::new(glob)).collect();
        move |name| globs.is_empty() || globs.iter().any(|glob| glob.matches(name))
    }
}

/// What a profile says for one kind of machine.
#[derive(Clone, Debug, Default, PartialEq)]
struct Layout {
    placement: Option<Placement>,
    groups: Vec<Group>,
    /// Its `hottest`, where that is a number.
    threads: Option<u32>,
    thread_variables: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
struct Variant {
    cores: RangeInclusive<i64>,
    threads_per_core: RangeInclusive<i64>,
    layout: Layout,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub name: String,
    pub description: String,
    images: Vec<String>,
    layout: Layout,
    variants: Vec<Variant>,
}

/// A profile as it applies to one container on one machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fitted {
    pub name: String,
    /// How many hot threads.
    pub threads: u32,
    pub placement: Option<Placement>,
    pub groups: Vec<Group>,
    pub thread_variables: Vec<String>,
}

impl Profile {
    fn layout_on(&self, topology: &Topology) -> &Layout {
        let fits = |variant: &&Variant| {
            variant.cores.contains(&(topology.cores().len() as i64))
                && variant.threads_per_core.contains(&(topology.smt_width() as i64))
        };
        self.variants.iter().find(fits).map_or(&self.layout, |variant| &variant.layout)
    }

    pub fn own_thread_count(&self, topology: &Topology) -> Option<u32> {
        self.layout_on(topology).threads
    }

    pub fn fit(&self, topology: &Topology, threads: Option<u32>, request: Millicores) -> Fitted {
        let layout = self.layout_on(topology);
        Fitted {
            name: self.name.clone(),
            threads: threads.or(layout.threads).unwrap_or(request.whole_cpus().max(1)),
            placement: layout.placement,
            groups: layout.groups.clone(),
            thread_variables: layout.thread_variables.clone(),
        }
    }
}

impl Fitted {
    pub fn exclusive_threads(&self) -> usize {
        let exclusive = self.groups.iter().any(|group| group.class == Class::Exclusive);
        if exclusive { self.threads as usize } else { 0 }
    }

    pub fn asks_for(&self) -> Option<Placement> {
        self.placement.or((self.exclusive_threads() > 0).then_some(Placement::Confined))
    }
}

pub fn parse_thread_count(text: &str) -> Result<u32, String> {
    text.trim().parse().ok().filter(|count| (1..=MAX_HOT_THREADS).contains(count)).ok_or_else(
        || format!("{} is not a number of threads; write 1 to {MAX_HOT_THREADS}", quoted(text)),
    )
}

/// Profiles set nothing else, which keeps out `OMP_PROC_BIND` and `OMP_PLACES`.
pub fn is_thread_variable(name: &str) -> bool {
    let plain = name.bytes().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == b'_');
    plain && (name.contains("THREAD") || name == "GOMAXPROCS")
}

#[cfg(test)]
pub fn built_in(name: &str, threads: u32) -> Fitted {
    let topology = crate::model::topology::uniform(4, 2);
    Catalog::default().get(name).unwrap().profile.fit(&topology, Some(threads), Millicores::ZERO)
}
