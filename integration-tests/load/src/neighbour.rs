//! The benchmark's noisy neighbours.
//!
//! They are told what to do, and count their work, in shared memory. A file or a socket would have a
//! lock, which a starved neighbour could hold against the process that measures.

use std::{
    sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::thread::futex;
use temper_load::Demand;

use crate::{on_threads, progress::now, shared, work::compute};

const MAX_NEIGHBOURS: usize = 64;
const ASLEEP: u32 = 0;
const UNBOUNDED: u32 = u32::MAX;
/// Work is counted in steps of this.
const STEP: Duration = Duration::from_micros(50);
/// Each neighbour's bursts come at its own period, between this and twice as much.
const SHORTEST_PERIOD: Duration = Duration::from_millis(5);

#[repr(C, align(64))]
struct Slot {
    /// Millicores, or one of the two constants.
    demand: AtomicU32,
    work_us: AtomicU64,
}

pub struct Neighbours(&'static [Slot; MAX_NEIGHBOURS]);

impl Neighbours {
    pub fn open() -> Result<Self> {
        // SAFETY: A slot holds only atomics.
        Ok(Self(unsafe { shared::map("/run/load/neighbours")? }))
    }

    /// Gives the first `count` that demand, and puts the others to sleep.
    pub fn command(&self, count: usize, demand: Demand) -> Result<()> {
        for (number, slot) in self.0.iter().enumerate() {
            let demand = match demand {
                _ if number >= count => ASLEEP,
                Demand::Millicores(millicores) => millicores,
                Demand::Unbounded => UNBOUNDED,
            };
            if slot.demand.swap(demand, Relaxed) != demand {
                futex::wake(&slot.demand, futex::Flags::empty(), i32::MAX as u32)?;
            }
        }
        Ok(())
    }

    pub fn work_done(&self) -> Duration {
        Duration::from_micros(self.0.iter().map(|slot| slot.work_us.load(Relaxed)).sum())
    }

    /// Is the neighbour of that number, for ever.
    pub fn run(&self, number: usize, threads: usize) -> Result<()> {
        let slot = self.0.get(number).context("too many neighbours")?;
        // Multiples of the golden ratio never line up, with each other or with the kernel's tick.
        let period =
            SHORTEST_PERIOD.mul_f64(1.0 + ((number + 1) as f64 * 0.618_033_988_75).fract());
        let work = |amount: Duration| {
            compute(amount);
            slot.work_us.fetch_add(amount.as_micros() as u64, Relaxed);
        };
        let thread = |index| -> Result<()> {
            let mut due = now();
            loop {
                match slot.demand.load(Relaxed) {
                    UNBOUNDED => work(STEP),
                    millicores if millicores != ASLEEP && index == 0 => {
                        // One that has fallen behind drops the bursts that it missed.
                        due = now().max(due + period);
                        sleep(due.saturating_sub(now()));
                        work(period * millicores / 1000);
                    }
                    // An error only means that the demand has changed already.
                    other => drop(futex::wait(&slot.demand, futex::Flags::empty(), other, None)),
                }
            }
        };
        on_threads(threads, thread).map(drop)
    }
}
