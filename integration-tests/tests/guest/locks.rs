//! A pod that is held back must not make the rest of the node wait for the kernel's locks.
//!
//! Each case measures the default kernel and then the plugin, in the same lockstep guest.

use anyhow::Result;
use temper_rig::{Container, ContainerSpec, Guest, Pod};

use crate::support::{WINDOW, expect, expect_near, pod};

const LOCKS: [&str; 3] =
    ["an RCU grace period", "a write to cgroup.procs", "reading every cmdline"];
const TRUE_LOOP: &str = "sh -c 'while :; do /bin/true; done'";

/// Starts each command that many times in the container.
fn start(guest: &Guest, container: &Container, commands: &[(usize, &str)]) -> Result<()> {
    let mut script = String::new();
    for (count, command) in commands {
        script += &format!(
            "for _ in $(seq {count}); do {command} </dev/null >/dev/null 2>&1 & pids+=($!); done\n"
        );
        // It takes this long to fill its memory.
        script += if command.starts_with("load fork") { "sleep 1.5\n" } else { "" };
    }
    // They start up outside, since a starved process would take minutes to.
    let cgroup = &container.cgroup;
    guest
        .sh(&format!(
            "{script} sleep 0.3
             for pid in ${{pids[@]}}; do echo $pid >{cgroup}/cgroup.procs; done"
        ))
        .map(drop)
}

/// Gives the longest wait for each of the `LOCKS`, in ms, of a process outside any pod.
fn longest_waits(guest: &Guest) -> Result<Vec<f64>> {
    let printed = guest.sh(&format!(
        "mkdir -p /sys/fs/cgroup/probe; sleep 1; load lock-waits {WINDOW} /sys/fs/cgroup/probe"
    ))?;
    Ok(printed.split(' ').map(str::parse).collect::<Result<_, _>>()?)
}

fn expect_no_longer(what: &str, default: &[f64], ours: &[f64]) -> Result<()> {
    let check = |((lock, default), &ours): ((&str, &f64), &f64)| {
        let what = format!("{what}, {lock}: {default:.0} ms on the default kernel, and with us");
        expect(&what, ours, ..=(2.0 * default).max(100.0))
    };
    // All are noted before the first failure ends the case.
    LOCKS.into_iter().zip(default).zip(ours).map(check).collect::<Vec<_>>().into_iter().collect()
}

fn limited_pod(guest: &Guest, limit: i64) -> Result<Pod> {
    guest.run_pod(&ContainerSpec::new("idle", limit).guaranteed().in_pod("limited", "normal"))
}

fn beside_a_limited_pod(guest: &Guest, limit: i64, commands: &[(usize, &str)]) -> Result<()> {
    let limited = limited_pod(guest, limit)?;
    start(guest, limited.main(), commands)?;
    let default = longest_waits(guest)?;
    guest.start_plugin("required")?;
    let ours = longest_waits(guest)?;
    let used = guest.usage_of(&[limited.main()], WINDOW)?[0];
    expect_no_longer(&format!("{limit}m"), &default, &ours)?;
    // The window can begin or end with an overrun that is not yet repaid.
    expect("the pod uses, m", used, 0.85 * limit as f64..1.15 * limit as f64)
}

pub fn eight_shell_loops_at_their_limit_delay_nobody(guest: &Guest) -> Result<()> {
    beside_a_limited_pod(guest, 200, &[(8, TRUE_LOOP)])
}

pub fn many_shell_loops_at_their_limit_delay_nobody(guest: &Guest) -> Result<()> {
    beside_a_limited_pod(guest, 100, &[(64, TRUE_LOOP)])
}

pub fn a_large_process_that_forks_at_its_limit_delays_nobody(guest: &Guest) -> Result<()> {
    beside_a_limited_pod(guest, 100, &[(1, "load fork 256 100"), (1, "load spin 64")])
}

pub fn a_mix_of_system_calls_at_its_limit_delays_nobody(guest: &Guest) -> Result<()> {
    let commands = [
        (1, "load churn-files 4 /tmp"),
        (2, "load remap 1"),
        (2, "dd if=/dev/zero of=/dev/null bs=1M"),
        (2, "sh -c 'while :; do ps ax; done'"),
    ];
    beside_a_limited_pod(guest, 200, &commands)
}

/// Gives the seconds that a pod takes to start, by the guest's clock.
fn time_a_start(guest: &Guest, name: &str) -> Result<f64> {
    let uptime = || anyhow::Ok(guest.sh("cut -d' ' -f1 /proc/uptime")?.parse::<f64>()?);
    let began = uptime()?;
    guest.run_pod(&pod(name, "normal", "idle", 100))?;
    Ok(uptime()? - began)
}

pub fn a_starved_background_pod_delays_nobody(guest: &Guest) -> Result<()> {
    let cpus = guest.machine.cpus();
    let pods = guest.run_pods(&[
        pod("starved", "background", "idle", 0),
        pod("high", "high", "idle", 500 * cpus as i64),
    ])?;
    start(guest, pods[0].main(), &[(32, TRUE_LOOP)])?;
    guest.sh(&pods[1].main().background_command(&format!("spin {cpus}")))?;
    let (default, start_by_default) = (longest_waits(guest)?, time_a_start(guest, "first")?);
    // Loading the scheduler beside the busy pods would take the host a long time.
    let freeze = |value| {
        guest.sh(&format!(
            "echo {value} | tee {{{},{}}}/cgroup.freeze",
            pods[0].cgroup, pods[1].cgroup
        ))
    };
    freeze(1)?;
    guest.start_plugin("required")?;
    freeze(0)?;
    let (ours, start) = (longest_waits(guest)?, time_a_start(guest, "second")?);
    let what = format!("a pod's start: {start_by_default:.2} s on the default kernel, and with us");
    let starts = expect(&what, start, ..=start_by_default);
    expect_no_longer("background", &default, &ours).and(starts)
}

pub fn living_in_the_kernel_beats_no_limit_and_no_tier(guest: &Guest) -> Result<()> {
    let dwellers = [(2, "dd if=/dev/zero of=/dev/null bs=16M"), (2, "load poll-ring")];
    let limited = limited_pod(guest, 200)?;
    start(guest, limited.main(), &dwellers)?;
    guest.sh("sleep 0.5")?;
    expect_near("a limit of 200m, m", guest.usage_of(&[limited.main()], WINDOW)?[0], 200.0)?;
    guest.sh(&format!("echo 1 >{}/cgroup.kill", limited.cgroup))?;

    let pods = guest
        .run_pods(&[pod("starved", "background", "idle", 0), pod("high", "high", "idle", 500)])?;
    start(guest, pods[0].main(), &dwellers)?;
    guest.sh(&pods[1].main().background_command("spin 2"))?;
    guest.sh("sleep 0.5")?;
    expect(
        "background, whose floor is 20m, m",
        guest.usage_of(&[pods[0].main()], WINDOW)?[0],
        15.0..23.0,
    )
}
