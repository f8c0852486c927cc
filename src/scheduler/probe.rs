//! The scheduler's maps that other threads use: counters to read, and threads' roles to write.

use std::{
    array,
    collections::HashMap,
    os::fd::{AsRawFd, OwnedFd},
    sync::Arc,
};

use libbpf_rs::{MapCore, MapFlags, MapHandle};
use rustix::{
    fs::OFlags,
    process::{Pid, PidfdFlags, pidfd_open},
};

use super::bpf::{Slot, types};
use crate::{
    config::profile::Class, model::container::ContainerId, policy::roles::Role, sys::threads::Tid,
};

/// As in bpf/interface.h.
const WAIT_BUCKETS: usize = 20;
const FIRST_WAIT_BOUND: f64 = 16e-6;
const PIDFD_THREAD: PidfdFlags = PidfdFlags::from_bits_retain(OFlags::EXCL.bits());

/// What has happened to a thread, or to a container's, since the scheduler was loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub wait_ns: u64,
    pub throttled_ns: u64,
    pub beside_own_ns: u64,
    pub beside_strangers_ns: u64,
    pub migrations: u64,
    pub preemptions: u64,
    pub waits: [u64; WAIT_BUCKETS],
}

impl Tally {
    pub fn since(&self, earlier: &Self) -> Self {
        let gain = |field: fn(&Self) -> u64| field(self).saturating_sub(field(earlier));
        Self {
            wait_ns: gain(|tally| tally.wait_ns),
            throttled_ns: gain(|tally| tally.throttled_ns),
            beside_own_ns: gain(|tally| tally.beside_own_ns),
            beside_strangers_ns: gain(|tally| tally.beside_strangers_ns),
            migrations: gain(|tally| tally.migrations),
            preemptions: gain(|tally| tally.preemptions),
            waits: array::from_fn(|index| self.waits[index].saturating_sub(earlier.waits[index])),
        }
    }

    /// In seconds. The last bucket also holds every longer wait.
    pub fn wait_bound(bucket: usize) -> f64 {
        FIRST_WAIT_BOUND * f64::from(1 << bucket)
    }

    /// In seconds, interpolated inside a bucket.
    pub fn wait_quantile(&self, quantile: f64) -> Option<f64> {
        let mut rank = quantile * self.waits.iter().sum::<u64>() as f64;
        self.waits.iter().enumerate().filter(|(_, count)| **count > 0).find_map(
            |(bucket, &count)| {
                let (part, high) = (rank / count as f64, Self::wait_bound(bucket));
                let low = if bucket == 0 { 0.0 } else { high / 2.0 };
                rank -= count as f64;
                (part <= 1.0).then_some(low + (high - low) * part)
            },
        )
    }
}

impl From<types::tally> for Tally {
    fn from(tally: types::tally) -> Self {
        Self {
            wait_ns: tally.wait_ns,
            throttled_ns: tally.throttled_ns,
            beside_own_ns: tally.beside_own_ns,
            beside_strangers_ns: tally.beside_strangers_ns,
            migrations: tally.migrations,
            preemptions: tally.preemptions,
            waits: tally.waits,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub throttling: crate::sys::cgroup::Throttling,
    pub rescues: u64,
    pub threads: Tally,
}

pub(super) struct Maps {
    pub group_stats: MapHandle,
    pub tasks: MapHandle,
    pub thread_roles: MapHandle,
}

pub struct Probe {
    pub(super) maps: Arc<Maps>,
    /// A container's own slot, and its pod's if that has a limit.
    pub(super) slots: HashMap<ContainerId, (Slot, Option<Slot>)>,
}

/// A struct of the scheduler's that holds only integers.
trait Integers: Copy {}
impl Integers for types::tally {}
impl Integers for types::group_stats {}

/// The start of a map's value.
fn look_up<T: Integers>(map: &MapHandle, key: [u8; 4]) -> Option<T> {
    let value = map.lookup(&key, MapFlags::ANY).ok()??;
    let bytes = value.get(..size_of::<T>())?;
    // SAFETY: there are enough bytes, and any bytes are valid integers.
    Some(unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}

/// Unlike a number, it means the same thread to the kernel from any pid namespace.
fn handle(tid: Tid) -> Option<OwnedFd> {
    pidfd_open(Pid::from_raw(tid)?, PIDFD_THREAD).ok()
}

impl Probe {
    /// Each load starts its counters and its roles afresh.
    pub fn is_same_load(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.maps, &other.maps)
    }

    /// A container is throttled when its pod is, so it counts its pod's throttling too.
    pub fn counters(&self, id: &str) -> Option<Counters> {
        let stats =
            |slot: Slot| look_up::<types::group_stats>(&self.maps.group_stats, slot.to_ne_bytes());
        let &(own, pod) = self.slots.get(id)?;
        let (own, pod) = (stats(own)?, pod.and_then(stats).unwrap_or_default());
        let throttling = crate::sys::cgroup::Throttling {
            periods: own.periods.max(pod.periods),
            throttled_periods: own.throttled_periods.max(pod.throttled_periods),
            throttled_ns: own.throttled_ns.max(pod.throttled_ns),
        };
        Some(Counters { throttling, rescues: own.rescues, threads: own.threads.into() })
    }

    pub fn tally(&self, tid: Tid) -> Option<Tally> {
        let thread = handle(tid)?;
        look_up::<types::tally>(&self.maps.tasks, thread.as_raw_fd().to_ne_bytes()).map(Tally::from)
    }

    /// False if it did not take, as when the thread has gone.
    pub fn set_role(&self, tid: Tid, role: Option<&Role>) -> bool {
        let class: i32 = match role.map(|role| role.class) {
            Some(Class::Exclusive | Class::Latency) => -1,
            None => 0,
            Some(Class::Yield) => 1,
        };
        let seat = role.and_then(|role| role.seat).map_or(0, |cpu| cpu as u32 + 1);
        let value = [class.to_ne_bytes(), seat.to_ne_bytes()].concat();
        handle(tid).is_some_and(|thread| {
            let key = thread.as_raw_fd().to_ne_bytes();
            self.maps.thread_roles.update(&key, &value, MapFlags::ANY).is_ok()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_come_from_the_buckets() {
        let mut tally = Tally::default();
        assert_eq!(tally.wait_quantile(0.5), None);
        (tally.waits[0], tally.waits[7]) = (98, 2);
        let micros = |quantile| (tally.wait_quantile(quantile).unwrap() * 1e6).round();
        assert_eq!([micros(0.49), micros(0.99)], [8.0, 1536.0]);
    }
}
