//! Sets of OS CPU numbers, written as Linux writes them: `0-3,8`.

use std::{
    fmt, ops,
    str::FromStr,
    sync::{Arc, LazyLock},
};

use bit_set::BitSet;
use serde::{Deserialize, Serialize};

use super::text::quoted;

/// The highest CPU number accepted, far above any kernel's `NR_CPUS`. It keeps `0-4000000000` from
/// allocating.
pub const MAX_CPU: usize = 65_535;

/// A set of OS CPU numbers, or of NUMA nodes. Clones share their bits, because nearly every
/// container has the same set.
#[derive(Clone, Debug, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct CpuSet {
    bits: Arc<BitSet>,
    /// Placement asks for these two of every core many times in each reply.
    len: usize,
    first: Option<usize>,
}

impl From<BitSet> for CpuSet {
    fn from(bits: BitSet) -> Self {
        Self { len: bits.count(), first: bits.iter().next(), bits: bits.into() }
    }
}

impl Default for CpuSet {
    fn default() -> Self {
        static EMPTY: LazyLock<Arc<BitSet>> = LazyLock::new(Arc::default);
        Self { bits: EMPTY.clone(), len: 0, first: None }
    }
}

/// The error for text that is not a CPU list. It holds the text, quoted.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0} is not a CPU list; write numbers and rising ranges, such as \"0-1,8\"")]
pub struct BadCpuList(String);

impl CpuSet {
    /// Returns the CPUs in rising order.
    pub fn iter(&self) -> impl Iterator<Item = usize> + '_ {
        self.bits.iter()
    }

    /// Returns the lowest CPU.
    pub fn first(&self) -> Option<usize> {
        self.first
    }

    /// Returns the number of CPUs.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the set has no CPU. NRI reads such a cpuset as "no change".
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether the set has the CPU with this OS number.
    pub fn contains(&self, cpu: usize) -> bool {
        self.bits.contains(cpu)
    }

    /// Whether `other` has every CPU of this set. That holds for an empty set.
    pub fn is_subset(&self, other: &Self) -> bool {
        self.bits.is_subset(&other.bits)
    }

    /// Whether the two sets have a CPU in common.
    pub fn overlaps(&self, other: &Self) -> bool {
        !self.bits.is_disjoint(&other.bits)
    }

    /// Returns the CPUs that are in any of `sets`.
    pub fn union<'a>(sets: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut all = BitSet::new();
        for set in sets {
            all.union_with(&set.bits);
        }
        all.into()
    }
}

/// Compares a machine word at a time. `BitSet` compares CPU by CPU, which would be most of a
/// reply's time on a large node.
impl PartialEq for CpuSet {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.bits, &other.bits) || (self.len == other.len && self.is_subset(other))
    }
}

impl ops::BitOr for &CpuSet {
    type Output = CpuSet;

    fn bitor(self, other: Self) -> CpuSet {
        CpuSet::union([self, other])
    }
}

impl ops::BitAnd for &CpuSet {
    type Output = CpuSet;

    fn bitand(self, other: Self) -> CpuSet {
        self - &(self - other)
    }
}

impl ops::Sub for &CpuSet {
    type Output = CpuSet;

    fn sub(self, other: Self) -> CpuSet {
        let mut rest = BitSet::clone(&self.bits);
        rest.difference_with(&other.bits);
        rest.into()
    }
}

impl FromIterator<usize> for CpuSet {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        cpus.into_iter().collect::<BitSet>().into()
    }
}

impl FromStr for CpuSet {
    type Err = BadCpuList;

    fn from_str(list: &str) -> Result<Self, BadCpuList> {
        let bad = || BadCpuList(quoted(list));
        let number = |text: &str| text.trim().parse().ok().filter(|&cpu| cpu <= MAX_CPU);
        let mut cpus = BitSet::new();
        for range in list.split(',').filter(|range| !range.trim().is_empty()) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            match (number(first), number(last)) {
                (Some(first), Some(last)) if first <= last => cpus.extend(first..=last),
                _ => return Err(bad()),
            }
        }
        Ok(cpus.into())
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut cpus = self.iter().peekable();
        let mut separator = "";
        while let Some(first) = cpus.next() {
            let mut last = first;
            while let Some(next) = cpus.next_if_eq(&(last + 1)) {
                last = next;
            }
            write!(f, "{separator}{first}")?;
            if last > first {
                write!(f, "-{last}")?;
            }
            separator = ",";
        }
        Ok(())
    }
}

impl From<CpuSet> for String {
    fn from(cpus: CpuSet) -> Self {
        cpus.to_string()
    }
}

impl TryFrom<String> for CpuSet {
    type Error = BadCpuList;

    fn try_from(list: String) -> Result<Self, BadCpuList> {
        list.parse()
    }
}

/// Parses a list that a test knows to be valid.
#[cfg(test)]
pub fn cpus(list: &str) -> CpuSet {
    list.parse().unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_loosely_and_written_canonically() {
        for (given, written) in
            [("", ""), ("3,1,2", "1-3"), (" 0 - 1, 8,\n", "0-1,8"), ("5-5", "5")]
        {
            assert_eq!(cpus(given).to_string(), written);
        }
    }

    #[test]
    fn bad_lists_are_refused() {
        for list in ["a", "3-1", "-1", "1-", "1-2-3", "0 1", "0-4000000000"] {
            assert!(list.parse::<CpuSet>().is_err(), "{list}");
        }
    }

    #[test]
    fn equality_ignores_how_a_set_was_made() {
        assert_eq!(&cpus("0,500") - &cpus("500"), cpus("0"));
        assert_eq!(&cpus("0") | &(&cpus("500") - &cpus("500")), cpus("0"));
    }
}
