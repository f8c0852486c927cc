//! The ways to protect a workload. Each is put on a running node, and taken off again.

use std::fmt;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;
use temper_rig::{Guest, eventually};

use crate::{
    scenario::{Cores, NAMESPACE},
    stage::Stage,
};

const HIDE_SCHED_EXT: &str = "/run/systemd/system/temper.service.d/fallback.conf";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Arm {
    Default,
    Quotas,
    StaticBlind,
    StaticCores,
    CpuIdle,
    Layered,
    Fallback,
    Tier,
    Profile,
    LendIdle,
}

impl fmt::Display for Arm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Default => "default kernel",
            Self::Quotas => "quotas on neighbours",
            Self::StaticBlind => "static cpuset, SMT-blind",
            Self::StaticCores => "static cpuset, whole cores",
            Self::CpuIdle => "cpu.idle on neighbours",
            Self::Layered => "scx_layered",
            Self::Fallback => "temper, fallback",
            Self::Tier => "temper, tier alone",
            Self::Profile => "temper, profile",
            Self::LendIdle => "temper, lend-idle",
        })
    }
}

impl Arm {
    pub fn is_ours(self) -> bool {
        matches!(self, Self::Fallback | Self::Tier | Self::Profile | Self::LendIdle)
    }

    pub fn lets_neighbours_use_idle_cpus(self) -> bool {
        matches!(self, Self::Default | Self::CpuIdle | Self::Layered | Self::LendIdle)
    }

    /// Measures with this arm in force, and leaves the default kernel behind.
    pub fn around<T>(self, stage: &Stage, measure: impl FnOnce() -> Result<T>) -> Result<T> {
        let guest = stage.guest;
        match self {
            Self::Default => {}
            Self::Quotas => {
                stage.set_on_neighbours("cpu.max", stage.cores.neighbours_request() * 100)?
            }
            Self::StaticBlind | Self::StaticCores => {
                let (own, rest) = static_cpus(&stage.cores, self == Self::StaticCores);
                guest.sh(&format!("echo {own} >{}/cpuset.cpus", stage.workload.main().cgroup))?;
                stage.set_on_neighbours("*/cpuset.cpus", rest)?;
            }
            Self::CpuIdle => stage.set_on_neighbours("cpu.idle", 1)?,
            Self::Layered => start_layered(stage)?,
            _ => self.start_plugin(stage)?,
        }
        let measured = measure()?;

        let scheduler = guest.kernel_scheduler()?;
        let expected = match self {
            Self::Layered => "layered",
            Self::Tier | Self::Profile | Self::LendIdle => "temper",
            _ => "",
        };
        // A rival that is ejected is measured as its users would find it, but we get no such excuse.
        if self == Self::Layered && scheduler.is_empty() {
            eprintln!("the kernel ejected scx_layered during this round");
        } else {
            ensure!(
                scheduler.starts_with(expected) && scheduler.is_empty() == expected.is_empty(),
                "{self} ended under the scheduler {scheduler:?}"
            );
        }
        if self.is_ours() {
            ensure!(guest.status()?["scheduler"]["ejections"] == 0, "our scheduler was ejected");
        }
        leave(guest)?;
        stage.reset_cgroups()?;
        Ok(measured)
    }

    fn start_plugin(self, stage: &Stage) -> Result<()> {
        let (guest, scenario) = (stage.guest, stage.scenario);
        let mut set = json!({"tier": scenario.tier, "lendIdle": self == Self::LendIdle});
        if let Some(profile) = scenario.profile.as_ref().filter(|_| self != Self::Tier) {
            set["profile"] = profile.as_str().into();
            if let Some(threads) = &scenario.threads {
                set["threads"] = stage.cores.fill_in(threads).parse::<u32>()?.into();
            }
        }
        let config = json!({"rules": [{"match": {"namespace": NAMESPACE}, "set": set}]});
        guest.write("/etc/temper/config.yaml", &config.to_string())?;
        if self == Self::Fallback {
            guest.write(HIDE_SCHED_EXT, "[Service]\nTemporaryFileSystem=/sys/kernel")?;
            guest.sh("systemctl daemon-reload")?;
        }
        guest.sh("temper safe-mode off")?;
        guest.launch_plugin("auto")?;
        guest.await_scheduler(if self == Self::Fallback { "fallback" } else { "running" })?;
        eventually(|| {
            let status = guest.status()?;
            ensure!(status["settled"] == true, "its cpusets are still on their way");
            Ok(())
        })
    }
}

/// Stops whichever scheduler runs. Safe mode gives the cpusets back.
pub fn leave(guest: &Guest) -> Result<()> {
    guest
        .sh(&format!(
            "if systemctl -q is-active temper; then temper safe-mode on; systemctl stop temper; fi
             if systemctl -q is-active layered; then systemctl stop layered; fi
             if [ -e {HIDE_SCHED_EXT} ]; then rm {HIDE_SCHED_EXT}; systemctl daemon-reload; fi"
        ))
        .map(drop)
}

/// The workload's CPUs and the neighbours'. The kubelet's static policy packs siblings first.
fn static_cpus(cores: &Cores, whole: bool) -> (String, String) {
    let ownable = cores.0[1..].concat();
    let (own, rest) = ownable.split_at(if whole { ownable.len() } else { cores.hot() });
    let list = |cpus: &[usize]| cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
    (list(own), list(&[&cores.0[0], rest].concat()))
}

fn start_layered(stage: &Stage) -> Result<()> {
    let cgroup = stage.workload.cgroup.trim_start_matches("/sys/fs/cgroup/");
    let layers = include_str!("layered.json").replace("{workload}", cgroup);
    stage.guest.write("/tmp/layered.json", &layers)?;
    stage.guest.sh(
        "systemd-run -q --collect -u layered -p KillSignal=INT /tmp/scx_layered file:/tmp/layered.json
         until grep -qx enabled /sys/kernel/sched_ext/state; do
           systemctl -q is-active layered || { journalctl -u layered -n 20 >&2; exit 1; }
           sleep 1
         done",
    ).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blind_cpuset_packs_siblings_and_a_whole_one_takes_cores() {
        let cores = Cores((0..4).map(|core| vec![core, core + 4]).collect());
        assert_eq!(static_cpus(&cores, false), ("1,5,2".into(), "0,4,6,3,7".into()));
        assert_eq!(static_cpus(&cores, true), ("1,5,2,6,3,7".into(), "0,4".into()));
    }
}
