//! Reading what the guest's kernel says about containers.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};

use crate::{Container, Guest};

/// How late a sleeping thread woke, in microseconds.
#[derive(Clone, Copy, Debug)]
pub struct Latency {
    /// One wake-up in a hundred was later than this.
    pub p99: f64,
}

fn numbers(text: &str) -> Result<Vec<f64>> {
    text.split_whitespace()
        .map(|word| word.parse().with_context(|| format!("not a number: {text}")))
        .collect()
}

impl Container {
    /// Gives a script that runs `load` inside the container's cgroup.
    pub fn command(&self, load: &str) -> String {
        format!("(echo $BASHPID >{}/cgroup.procs; exec load {load})", self.cgroup)
    }

    /// Is like [`Self::command`], but the script returns at once and leaves the load running.
    pub fn background_command(&self, load: &str) -> String {
        format!("{} </dev/null >/dev/null 2>&1 &", self.command(load))
    }
}

impl Guest {
    /// Measures each cgroup's CPU use over the same seconds, from `cpu.stat`, in millicores.
    pub fn usage(&self, cgroups: &[&str], seconds: u32) -> Result<Vec<f64>> {
        numbers(&self.sh(&format!("load usage {seconds} {}", cgroups.join(" ")))?)
    }

    /// Is [`Self::usage`] for containers.
    pub fn usage_of(&self, containers: &[&Container], seconds: u32) -> Result<Vec<f64>> {
        self.usage(
            &containers.iter().map(|container| container.cgroup.as_str()).collect::<Vec<_>>(),
            seconds,
        )
    }

    /// Reads the CPUs that the kernel lets each container use, whatever the plugin believes.
    pub fn effective_cpus(&self, containers: &[&Container]) -> Result<Vec<String>> {
        let files: Vec<_> = containers
            .iter()
            .map(|container| format!("{}/cpuset.cpus.effective", container.cgroup))
            .collect();
        Ok(self.sh(&format!("cat {}", files.join(" ")))?.lines().map(String::from).collect())
    }

    /// Runs a `load` command in the container, and gives the numbers that it prints.
    pub fn probe(&self, container: &Container, load: &str) -> Result<Vec<f64>> {
        numbers(&self.sh(&container.command(load))?)
    }

    /// Measures a thread in the container that wakes every `period_us` and works for `busy_us`.
    pub fn latency(
        &self,
        container: &Container,
        seconds: u32,
        period_us: u32,
        busy_us: u32,
    ) -> Result<Latency> {
        match self.probe(container, &format!("latency {seconds} {period_us} {busy_us}"))?[..] {
            [_median, p99] => Ok(Latency { p99 }),
            _ => anyhow::bail!("no latency figures"),
        }
    }

    /// Gives the share of samples that pass `test`, which is told how many of the container's
    /// threads are runnable, and on which cores.
    fn share_of_samples(
        &self,
        container: &Container,
        threads: usize,
        seconds: u32,
        test: impl Fn(usize, HashSet<usize>) -> bool,
    ) -> Result<f64> {
        let core = |&cpu: &f64| cpu as usize / self.machine.threads;
        let samples = self.sh(&format!("load where {seconds} {} {threads}", container.cgroup))?;
        let samples = samples.lines().map(numbers).collect::<Result<Vec<_>>>()?;
        ensure!(samples.len() >= 20, "only {} samples", samples.len());
        let passes = |cpus: &&Vec<f64>| test(cpus.len(), cpus.iter().map(core).collect());
        Ok(samples.iter().filter(passes).count() as f64 / samples.len() as f64)
    }

    /// Gives the share of samples in which each of the container's `threads` busy threads is on a
    /// different core.
    pub fn share_spread(&self, container: &Container, threads: usize, seconds: u32) -> Result<f64> {
        self.share_of_samples(container, threads, seconds, |_, cores| cores.len() == threads)
    }

    /// Gives the share of samples in which any busy thread is on the first core, which is reserved.
    pub fn share_on_reserved(
        &self,
        container: &Container,
        threads: usize,
        seconds: u32,
    ) -> Result<f64> {
        self.share_of_samples(container, threads, seconds, |_, cores| cores.contains(&0))
    }

    /// Gives the share of samples in which two busy threads are runnable on one core.
    pub fn share_stacked(
        &self,
        container: &Container,
        threads: usize,
        seconds: u32,
    ) -> Result<f64> {
        self.share_of_samples(container, threads, seconds, |runnable, cores| cores.len() < runnable)
    }
}
