//! The tests' loads, which only use the CPU.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    num::NonZeroU64,
    path::Path,
    sync::{Barrier, OnceLock},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use rustix::{
    process::setpriority_process,
    thread::{CpuSet, gettid, sched_getcpu, sched_setaffinity, set_current_timer_slack},
    time::{ClockId, clock_gettime},
};

use crate::{on_threads, print, work::compute};

/// The work between two looks at the clock.
const STEP: Duration = Duration::from_micros(50);

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

pub fn spin(threads: usize, pin: Option<usize>, yields: bool, after: Option<&Path>) -> Result<()> {
    if let Some(cpu) = pin {
        let mut cpus = CpuSet::new();
        cpus.set(cpu);
        sched_setaffinity(None, &cpus)?;
    }
    // Otherwise the first threads would starve the one that starts the rest.
    let all_started = Barrier::new(threads);
    // Only one opens the FIFO: starved threads would queue on its lock, and not be runnable.
    let gate = OnceLock::new();
    let spinner = |_| -> Result<()> {
        if all_started.wait().is_leader() {
            let opened = after.map(File::open).transpose();
            gate.get_or_init(|| ());
            opened?;
        }
        gate.wait();
        loop {
            if yields { thread::yield_now() } else { compute(STEP) }
        }
    };
    on_threads(threads, spinner).map(drop)
}

pub fn work(duration: Duration, nice: &[i32]) -> Result<()> {
    let until = Instant::now() + duration;
    let results = on_threads(nice.len(), |index| {
        setpriority_process(Some(gettid()), nice[index])?;
        let units = std::iter::repeat_with(|| compute(STEP))
            .take_while(|()| Instant::now() < until)
            .count();
        Ok([cpu_time().as_millis(), units as u128])
    })?;
    print(results.concat());
    Ok(())
}

pub fn roam(duration: Duration, threads: usize, counts: bool) -> Result<()> {
    let until = Instant::now() + duration;
    let visits = on_threads(threads, |index| {
        // The thread starts wherever its parent was moved from.
        thread::sleep(Duration::from_millis(50));
        let mut visits = BTreeMap::<usize, usize>::new();
        while Instant::now() < until {
            *visits.entry(sched_getcpu()).or_default() += 1;
            if index % 2 == 0 { compute(STEP) } else { thread::sleep(Duration::from_millis(1)) }
        }
        Ok(visits)
    })?;
    let cpus: BTreeSet<_> = visits.iter().flat_map(BTreeMap::keys).collect();
    if counts {
        let last = cpus.last().map_or(0, |&&cpu| cpu);
        print((0..=last).map(|cpu| visits.iter().filter_map(|of| of.get(&cpu)).sum::<usize>()));
    } else {
        print(cpus);
    }
    Ok(())
}

pub fn latency(duration: Duration, period: Duration, busy: Duration) -> Result<()> {
    set_current_timer_slack(NonZeroU64::new(1))?;
    let until = Instant::now() + duration;
    let mut lateness = Vec::new();
    while Instant::now() < until {
        let due = Instant::now() + period - busy;
        thread::sleep(period - busy);
        lateness.push(due.elapsed().as_micros());
        compute(busy);
    }
    lateness.sort_unstable();
    print([50, 99].map(|percentile| lateness[lateness.len() * percentile / 100]));
    Ok(())
}
