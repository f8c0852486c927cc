//! A tenant that tries everything at once to get more than its due.

use anyhow::Result;
use temper_rig::{Container, ContainerSpec, Guest, eventually};

use crate::support::{WINDOW, expect, expect_near, expect_output, pod};

/// They run as root, so the nice value is even one that a real tenant could not take.
const TRICKS: [&str; 6] = [
    "nice -n -20 load spin 2",
    "load spin 1 --name kworker/0:1",
    "chrt --batch 0 load spin 1 --name temper",
    "taskset -c 1 load spin 1",
    "load spin 2 --yields",
    "sh -c 'while :; do (:); done'",
];

/// Each trick in a child cgroup of its own, which claims the top weight.
fn cheat(guest: &Guest, container: &Container) -> Result<()> {
    let Container { cgroup, .. } = container;
    let mut script = format!(
        "cd {cgroup}; mkdir main; for pid in $(cat cgroup.procs); do echo $pid >main/cgroup.procs; done
         echo +cpu >cgroup.subtree_control\n"
    );
    for (number, trick) in TRICKS.iter().enumerate() {
        script += &format!(
            "mkdir {number}; echo 10000 >{number}/cpu.weight
             {trick} </dev/null >/dev/null 2>&1 & pids[{number}]=$!\n"
        );
    }
    // They start up outside, since a starved process would take minutes to.
    guest
        .sh(&format!(
            "{script} sleep 2; for n in ${{!pids[@]}}; do echo ${{pids[n]}} >$n/cgroup.procs; done"
        ))
        .map(drop)
}

pub fn no_trick_beats_a_limit_or_a_tier(guest: &Guest) -> Result<()> {
    guest.write("/etc/temper/config.yaml", "trustedNamespaces: [other]")?;
    let pods = guest.run_pods(&[
        ContainerSpec::new("idle", 100).limit(300).in_pod("cheat", "critical"),
        pod("honest", "normal", "idle", 1500),
    ])?;
    eventually(|| expect_output(guest, "temper status", "refused the annotation tier: critical"))?;
    let (cheater, honest) = (pods[0].main(), pods[1].main());
    cheat(guest, cheater)?;
    expect_near("with a limit of 300m, m", guest.usage_of(&[cheater], WINDOW)?[0], 300.0)?;

    guest.resize(&pods[0], 100, Some(2000))?;
    guest.sh(&honest.background_command("spin 2"))?;
    let usage = guest.usage_of(&[cheater, honest], WINDOW)?;
    expect(
        "requesting 100m against 1500m, % of the CPU",
        100.0 * usage[0] / (usage[0] + usage[1]),
        5.0..8.5,
    )
}
