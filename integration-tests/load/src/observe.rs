//! Watching other tasks.

use std::{
    cmp::Reverse,
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use crate::print;

pub fn cpu_time_of(cgroup: &Path) -> Result<Duration> {
    let stat = fs::read_to_string(cgroup.join("cpu.stat"))?;
    let micros =
        stat.lines().find_map(|line| line.strip_prefix("usage_usec ")).context("no usage_usec")?;
    Ok(Duration::from_micros(micros.parse()?))
}

pub fn usage(duration: Duration, cgroups: &[PathBuf]) -> Result<()> {
    // Each reading has its own time, as the reader can be kept waiting between two.
    let read = |cgroup: &PathBuf| cpu_time_of(cgroup).map(|used| (Instant::now(), used));
    let read_all = || cgroups.iter().map(read).collect::<Result<Vec<_>>>();
    // Lets the login that started this finish, which would otherwise be part of the figure.
    sleep(Duration::from_millis(500));
    let before = read_all()?;
    sleep(duration);
    let millicores = |((began, from), (ended, to)): ((Instant, Duration), (Instant, Duration))| {
        1000.0 * (to - from).div_duration_f64(ended - began)
    };
    print(before.into_iter().zip(read_all()?).map(millicores));
    Ok(())
}

pub fn sample_cpus(duration: Duration, cgroup: &Path, hottest: usize) -> Result<()> {
    let listed = fs::read_to_string(cgroup.join("cgroup.threads"))?;
    let mut threads: Vec<&str> = listed.lines().collect();
    let cpu_time = |thread: &str| {
        let stat = fs::read_to_string(format!("/proc/{thread}/task/{thread}/stat")).ok()?;
        stat.rsplit_once(") ")?
            .1
            .split(' ')
            .skip(11)
            .take(2)
            .map(|ticks| ticks.parse::<u64>().ok())
            .sum::<Option<u64>>()
    };
    let before: HashMap<_, _> = threads.iter().map(|&thread| (thread, cpu_time(thread))).collect();
    sleep(Duration::from_millis(500));
    threads.sort_by_cached_key(|thread| {
        Reverse(cpu_time(thread).zip(before[thread]).map(|(now, then)| now - then))
    });
    threads.truncate(hottest);
    let cpu_if_runnable = |thread: &str| {
        let stat = fs::read_to_string(format!("/proc/{thread}/task/{thread}/stat")).ok()?;
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        (fields.next()? == "R").then(|| fields.nth(35)?.parse::<usize>().ok())?
    };
    let until = Instant::now() + duration;
    let mut samples: Vec<Vec<usize>> = Vec::new();
    while Instant::now() < until {
        sleep(Duration::from_micros(9_700));
        samples.push(threads.iter().copied().filter_map(cpu_if_runnable).collect());
    }
    samples.into_iter().for_each(print);
    Ok(())
}
