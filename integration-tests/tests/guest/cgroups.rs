//! Limits and weights on cgroups that no runtime reports: inside a container, and systemd's units.

use anyhow::Result;
use temper_rig::{Container, Guest, eventually};

use crate::support::{WINDOW, expect, expect_finding, expect_near, mains, owner, pod};

/// Gives the container's own process a child cgroup, so that others can have the cpu controller.
fn delegate(guest: &Guest, container: &Container) -> Result<()> {
    guest
        .sh(&format!(
            "cd {}; mkdir main; for pid in $(cat cgroup.procs); do echo $pid >main/cgroup.procs; done
             echo +cpu >cgroup.subtree_control",
            container.cgroup
        ))
        .map(drop)
}

/// Makes a child cgroup with one setting, starts a load there, and gives the child's folder.
fn add_child(
    guest: &Guest,
    parent: &Container,
    name: &str,
    setting: &str,
    load: &str,
) -> Result<String> {
    let child = Container { cgroup: format!("{}/{name}", parent.cgroup), ..parent.clone() };
    let (file, value) = setting.split_once('=').unwrap_or_default();
    let (folder, start) = (&child.cgroup, child.background_command(load));
    guest.sh(&format!("mkdir {folder}; echo {value} >{folder}/{file}; {start}"))?;
    Ok(child.cgroup)
}

/// The plugin reads the cgroup tree at most once a second, so this waits before it measures.
fn usage(guest: &Guest, cgroups: &[&str]) -> Result<Vec<f64>> {
    guest.sh("sleep 1.5")?;
    guest.usage(cgroups, WINDOW)
}

pub fn limits_hold_inside_a_container_and_inside_an_owner(guest: &Guest) -> Result<()> {
    let pods = guest.run_pods(&[pod("ci", "normal", "idle", 100), owner("ray", "idle", 1000)])?;
    let mut jobs = Vec::new();
    for container in mains(&pods) {
        delegate(guest, container)?;
        jobs.push(add_child(guest, container, "job", "cpu.max=20000", "spin 2")?);
    }
    let used = usage(guest, &[&jobs[0], &jobs[1]])?;
    expect_near("200m inside a container, m", used[0], 200.0)?;
    expect_near("200m inside an owner, m", used[1], 200.0)
}

pub fn weights_hold_inside_a_container(guest: &Guest) -> Result<()> {
    let pod = guest.run_pod(&pod("ci", "normal", "idle", 500))?;
    delegate(guest, pod.main())?;
    let heavy = add_child(guest, pod.main(), "heavy", "cpu.weight=900", "spin 1 --pin 1")?;
    let light = add_child(guest, pod.main(), "light", "cpu.weight=100", "spin 3 --pin 1")?;
    let used = usage(guest, &[&heavy, &light])?;
    expect("weights of 9 to 1, with one thread and three", used[0] / used[1], 8.5..9.5)?;
    guest.sh(&format!("echo 1 >{heavy}/cpu.idle"))?;
    expect("with cpu.idle, m", usage(guest, &[&heavy])?[0], 1.0..15.0)
}

pub fn weights_hold_between_units(guest: &Guest) -> Result<()> {
    guest.sh("systemd-run -q --collect -u heavy -p CPUWeight=900 load spin 1 --pin 1
         systemd-run -q --collect -u light -p CPUWeight=100 load spin 3 --pin 1")?;
    let [heavy, light] =
        ["heavy", "light"].map(|it| format!("/sys/fs/cgroup/system.slice/{it}.service"));
    let used = usage(guest, &[&heavy, &light])?;
    expect("CPUWeight of 9 to 1, with one thread and three", used[0] / used[1], 8.5..9.5)
}

pub fn too_many_cgroups_in_a_container_are_a_finding(guest: &Guest) -> Result<()> {
    let pod = guest.run_pod(&pod("crowd", "normal", "idle", 100))?;
    delegate(guest, pod.main())?;
    guest.sh(&format!("mkdir {}/{{1..200}}", pod.main().cgroup))?;
    eventually(|| expect_finding(&guest.explain("crowd", 1)?, "too-many-cgroups").map(drop))
}

pub fn shares_hold_down_to_ten_millicores(guest: &Guest) -> Result<()> {
    let requests: Vec<i64> = (0..30).map(|number| 10 + number % 8 * 10).collect();
    let spec = |(number, &request)| {
        pod(&format!("small-{number}"), "normal", "spin 2 --after /run/load/go", request)
    };
    let pods = guest.run_pods(&requests.iter().enumerate().map(spec).collect::<Vec<_>>())?;
    guest.start_spinners()?;
    let used = guest.usage_of(&mains(&pods), WINDOW)?;
    let per_request = used.iter().sum::<f64>() / requests.iter().sum::<i64>() as f64;
    let ratios = used.iter().zip(&requests).map(|(used, &it)| used / it as f64 / per_request);
    expect("the least CPU over fair share", ratios.clone().fold(f64::MAX, f64::min), 0.85..)?;
    expect("the most", ratios.fold(0.0, f64::max), ..1.15)
}
