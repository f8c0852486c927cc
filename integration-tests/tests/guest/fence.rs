//! Where threads run.

use anyhow::{Result, ensure};
use temper_rig::{Container, ContainerSpec, Guest, eventually};

use crate::support::{WINDOW, expect, expect_cpus, expect_near, expect_output, mains, owner, pod};

pub fn hot_threads_spread_over_cores(guest: &Guest) -> Result<()> {
    let neighbours = guest.run_neighbours(8, 75)?;
    let owner = guest.run_pod(&owner("owner", "spin 3", 3000))?;
    let spread = || guest.share_spread(owner.main(), 3, WINDOW).map(|share| 100.0 * share);
    expect("alone, % of samples on three cores", spread()?, 97.0..)?;
    guest.start_spinners()?;
    expect("with 8 neighbours, %", spread()?, 97.0..)?;

    guest.sh(&format!(
        "for cpus in 0-5 0-7; do
           for thread in $(<{}/cgroup.threads); do taskset -cp $cpus $thread; done; sleep 0.3
         done",
        owner.main().cgroup
    ))?;
    // A hot thread that the watchdog has preempted can move there too, for a fifth of a second.
    let on_reserved = 100.0 * guest.share_on_reserved(owner.main(), 3, WINDOW)?;
    expect("% on the reserved core, after being sent there", on_reserved, ..8.0)?;
    let usage = guest.usage_of(&mains(&neighbours), WINDOW)?;
    expect("the neighbours get the remaining core, m", usage.iter().sum(), 1780.0..2020.0)
}

pub fn a_brief_helper_lets_no_neighbour_beside_a_hot_thread(guest: &Guest) -> Result<()> {
    let owner = guest.run_pod(&pod("owner", "critical", "idle", 2000))?;
    let noise = guest.run_pod(&pod("noise", "background", "idle", 75))?;
    // The owner's core is 2-3, so one hot thread must guard 4-5.
    for (cpus, load) in [("2", "spin 1"), ("4", "spin 1"), ("3", "latency 9999 500 400")] {
        guest.sh(&format!("taskset -cp {cpus} $$; {}", owner.main().background_command(load)))?;
    }
    let work = guest.probe(noise.main(), "roam 2 12 --counts")?;
    let beside = 100.0 * work.get(5).unwrap_or(&0.0) / work.iter().sum::<f64>();
    expect("% of the neighbour's work on that thread's sibling", beside, ..1.0)
}

pub fn high_with_a_profile_keeps_neighbours_off_its_core(guest: &Guest) -> Result<()> {
    let noise = guest.run_pod(&pod("noise", "background", "idle", 75))?;
    let trainer = pod("trainer", "high", "idle", 1000).annotate("profile", "pytorch");
    let trainer = guest.run_pod(&trainer)?;
    guest.sh(&format!("taskset -cp 4 $$; {}", trainer.main().background_command("spin 1")))?;
    let work = guest.probe(noise.main(), "roam 2 12 --counts")?;
    let beside = 100.0 * work.get(5).unwrap_or(&0.0) / work.iter().sum::<f64>();
    expect("% of the neighbour's work on its thread's sibling", beside, ..1.0)
}

fn cpus_visited(guest: &Guest, container: &Container) -> Result<Vec<usize>> {
    Ok(guest.probe(container, "roam 1 12")?.iter().map(|&cpu| cpu as usize).collect())
}

pub fn strangers_stay_off_owned_cores(guest: &Guest) -> Result<()> {
    let owner = guest.run_pod(&owner("owner", "idle", 4000))?;
    // Its cpuset holds every CPU, so only the fence can keep it out.
    let unmanaged =
        guest.run_pod(&pod("unmanaged", "high", "idle", 500).annotate("ignore", "true"))?;
    expect_cpus(guest, &[(&unmanaged, "0-7")])?;
    let visited = cpus_visited(guest, unmanaged.main())?;
    ensure!(visited == [0, 1, 6, 7], "a container ran on {visited:?}");
    let visited = guest.sh("load roam 1 12")?;
    ensure!(visited == "0 1 6 7", "a process outside pods ran on {visited}");
    let visited = cpus_visited(guest, owner.main())?;
    ensure!((2..6).all(|cpu| visited.contains(&cpu)), "the owner ran on {visited:?}");

    let pause = Container { cgroup: format!("{}/{}", owner.cgroup, owner.id), id: String::new() };
    let visited = cpus_visited(guest, &pause)?;
    ensure!(visited == [0, 1, 6, 7], "a pause container ran on {visited:?}");

    // The exceptions, even beside a busy owner: a kernel thread on each CPU, which this file waits
    // for, and an affinity that leaves no choice.
    guest.sh(&owner.main().background_command("spin 4"))?;
    guest
        .sh("timeout 20 sh -c 'for _ in $(seq 20); do echo 1 >/proc/sys/vm/stat_refresh; done'")?;
    expect_output(guest, "taskset -c 3 load roam 1 2", "3")
}

pub fn idle_cores_are_lent(guest: &Guest) -> Result<()> {
    let owner = guest
        .run_pod(&owner("owner", "latency 9999 10000 2000", 1000).annotate("lend-idle", "true"))?;
    let pods = guest.run_pods(&[
        pod("noise", "background", "spin 8", 75),
        pod("normal", "normal", "idle", 75),
    ])?;
    expect_cpus(guest, &[(&owner, "1"), (&pods[0], "0-1"), (&pods[1], "0")])?;
    let usage = guest.usage_of(&[owner.main(), pods[0].main()], WINDOW)?;
    expect_near("the owner uses, m", usage[0], 200.0)?;
    // Counts the shared CPU as all the borrower's, which understates what it borrowed.
    expect(
        "background gets, % of the owner's idle time",
        100.0 * (usage[1] - 1000.0) / (1000.0 - usage[0]),
        95.0..,
    )
}

pub fn a_lent_core_is_cleared_whole(guest: &Guest) -> Result<()> {
    let owner = guest.run_pod(
        &owner("owner", "idle", 2000)
            .annotate("lend-idle", "true")
            .annotate("placement", "confined"),
    )?;
    let noise = guest.run_pod(&pod("noise", "background", "idle", 75))?;
    // An even spread would put 12.5% on each CPU.
    let borrowed = || -> Result<[f64; 2]> {
        let work = guest.probe(noise.main(), "roam 1 16 --counts")?;
        Ok([2, 3].map(|cpu| 100.0 * work.get(cpu).unwrap_or(&0.0) / work.iter().sum::<f64>()))
    };
    let [first, second] = borrowed()?;
    expect("with the owner idle, % of the borrower's work on each CPU", first.min(second), 10.0..)?;

    guest.sh(&owner.main().background_command("spin 1"))?;
    eventually(|| guest.sh(&format!("[ $(wc -l <{}/cgroup.threads) = 3 ]", owner.main().cgroup)))?;
    expect("with one thread of the owner busy, % on both", borrowed()?.iter().sum(), ..1.0)
}

pub fn work_and_tiers_cross_domains(guest: &Guest) -> Result<()> {
    let mut systemd = pod("noise", "background", "idle", 500);
    (systemd.systemd_driver, systemd.runc) = (true, true);
    let limited = ContainerSpec::new("idle", 100).limit(300).in_pod("limited", "high");
    let pods = guest.run_pods(&[pod("high", "high", "idle", 100), systemd, limited])?;
    let visited = cpus_visited(guest, pods[1].main())?;
    ensure!(visited == [0, 1, 2, 3], "alone, it ran on {visited:?}");

    for pod in pods.iter().rev() {
        // The idle process, the new one and its threads. Until `high` has them, it leaves CPUs free.
        let started = format!("[ $(wc -l <{}/cgroup.threads) -ge 6 ]", pod.main().cgroup);
        guest.sh(&pod.main().background_command("spin 4"))?;
        guest.sh(&format!("until {started}; do sleep 0.1; done"))?;
    }
    let usage = guest.usage_of(&mains(&pods), WINDOW)?;
    // Its floor is 1%. If it kept even one CPU from a `high` thread in the other domain, it would be 25%.
    expect(
        "background's part of the CPU time, %",
        100.0 * usage[1] / usage.iter().sum::<f64>(),
        0.8..4.0,
    )?;
    expect_near("a limit of 300m over two NUMA nodes, m", usage[2], 300.0)
}

pub fn cpusets_can_flip_between_caches_under_load(guest: &Guest) -> Result<()> {
    let pod =
        guest.run_pod(&pod("flipped", "normal", "hackbench", 500).annotate("ignore", "true"))?;
    let cgroup = &pod.main().cgroup;
    // Tasks also exit in cgroups that are then removed.
    guest.sh(&format!(
        "for cpus in $(printf '0-1 2-3 1 3 %.0s' {{1..8}}); do
           echo $cpus >{cgroup}/cpuset.cpus; mkdir {0}/brief
           (echo $BASHPID >{0}/brief/cgroup.procs); until rmdir {0}/brief; do sleep 0.1; done
         done",
        pod.cgroup
    ))?;
    expect("left on one CPU, it gets, m", guest.usage(&[cgroup], 2)?[0], 400.0..1100.0)?;
    ensure!(cpus_visited(guest, pod.main())? == [3], "it kept a CPU that it lost");
    Ok(())
}
