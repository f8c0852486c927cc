//! The ways to protect a workload. Each is put on a running node, and taken off again.

use std::{fmt, fs, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;
use temper_rig::{Guest, cached, eventually};

use crate::{
    scenario::{Cores, NAMESPACE},
    stage::{BURSTABLE, Stage},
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

    /// From one such arm to the next, only the config changes.
    pub fn runs_our_scheduler(self) -> bool {
        matches!(self, Self::Tier | Self::Profile | Self::LendIdle)
    }

    /// A profile needs time to find the hottest threads, and scx_layered to size its layers.
    pub fn warm_up(self) -> Duration {
        let adapts = matches!(self, Self::Profile | Self::LendIdle | Self::Layered);
        Duration::from_millis(if adapts { 1500 } else { 500 })
    }

    pub fn put_on(self, stage: &Stage, layers: Option<&Path>) -> Result<()> {
        // Nothing stands behind the model's first core, and no arm can know it. scx_layered serves
        // a confined task last, so its layer keeps the workload away instead.
        if stage.models_smt && self != Self::Layered {
            stage.confine_workload(&static_cpus(&stage.cores, true).0)?;
        }
        match self {
            Self::Default => Ok(()),
            Self::Quotas => stage.set_on_neighbours(
                "cpu.max",
                stage.scenario.neighbours_request(&stage.cores) * 100,
            ),
            Self::StaticBlind | Self::StaticCores => {
                let (own, rest) = static_cpus(&stage.cores, self == Self::StaticCores);
                stage.confine_workload(&own)?;
                stage.set_on_neighbours("*/cpuset.cpus", rest)
            }
            // It ranks a cgroup only against its siblings.
            Self::CpuIdle if stage.scenario.guaranteed => {
                stage.guest.sh(&format!("echo 1 >{BURSTABLE}/cpu.idle")).map(drop)
            }
            Self::CpuIdle => stage.set_on_neighbours("cpu.idle", 1),
            Self::Layered => start_layered(stage, layers),
            _ => self.start_plugin(stage),
        }
    }

    /// After an ejection, the figures would be the default kernel's under another name.
    pub fn check_it_held(self, guest: &Guest) -> Result<()> {
        let scheduler = guest.kernel_scheduler()?;
        let expected = match self {
            Self::Layered => "layered",
            _ if self.runs_our_scheduler() => "temper",
            _ => "",
        };
        ensure!(
            scheduler.starts_with(expected) && scheduler.is_empty() == expected.is_empty(),
            "{self} ended under the scheduler {scheduler:?}; the kernel's last word: {}",
            guest.sh("dmesg | grep sched_ext | tail -n 3")?
        );
        if self.runs_our_scheduler() {
            ensure!(guest.status()?["scheduler"]["ejections"] == 0, "our scheduler was ejected");
        }
        Ok(())
    }

    fn start_plugin(self, stage: &Stage) -> Result<()> {
        let (guest, scenario) = (stage.guest, stage.scenario);
        let lends = self == Self::LendIdle;
        let profile = scenario.profile.as_deref().filter(|_| self != Self::Tier);
        let mut set = json!({"tier": scenario.tier, "lendIdle": lends});
        if let Some(profile) = profile {
            set["profile"] = profile.into();
            if let Some(threads) = &scenario.threads {
                set["threads"] = stage.cores.fill_in(threads).parse::<u32>()?.into();
            }
        }
        let config =
            json!({"rules": [{"match": {"namespace": NAMESPACE, "container": "c0"}, "set": set}]});
        guest.write("/etc/temper/config.yaml", &config.to_string())?;
        if self == Self::Fallback {
            guest.write(HIDE_SCHED_EXT, "[Service]\nTemporaryFileSystem=/sys/kernel")?;
            guest.sh("systemctl daemon-reload")?;
        }
        guest.launch_plugin("auto")?;
        let state = if self == Self::Fallback { "fallback" } else { "running" };
        eventually(|| {
            let status = guest.status()?;
            let containers = status["containers"].as_array().into_iter().flatten();
            let own = containers
                .clone()
                .find(|it| it["namespace"] == NAMESPACE)
                .context("no workload")?;
            ensure!(
                status["settled"] == true
                    && status["scheduler"]["state"] == state
                    && own["profile"].as_str() == profile
                    && own["reason"].to_string().contains("lends its cores") == lends,
                "{self} is not in force: {} {own}",
                status["scheduler"]
            );
            // The runtime goes on updating containers for seconds after the plugin has replied.
            let found = stage.cpusets()?;
            for container in containers {
                let [id, cpus] = ["id", "cpus"].map(|key| container[key].as_str().unwrap_or(""));
                let line = format!("{id}/cpuset.cpus:{cpus}");
                ensure!(found.lines().any(|it| it.ends_with(&line)), "{id} is not on {cpus}");
            }
            Ok(())
        })
    }
}

/// Stops whichever scheduler runs, and makes the plugin forget its grants.
pub fn leave(guest: &Guest) -> Result<()> {
    guest
        .sh(&format!(
            "systemctl stop temper; rm -f /run/temper/state.json
             if [ -e /sys/fs/cgroup/system.slice/layered.service ]; then systemctl stop layered; fi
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

pub fn install_layered(guest: &Guest) -> Result<()> {
    if guest.is_virtual() {
        // It does not load without this.
        let config = cached(&["kernel", &guest.machine.kernel])?.join("config");
        guest.upload(&config, "/boot/config-$(uname -r)")?;
    }
    guest.upload(&cached(&["layered"])?.join("bin/scx_layered"), "/tmp/scx_layered")
}

fn start_layered(stage: &Stage, file: Option<&Path>) -> Result<()> {
    let read = |file: &Path| {
        fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
    };
    let layers = file.map_or(Ok(include_str!("layered.json").into()), read)?;
    let cgroup = stage.workload.cgroup.trim_start_matches("/sys/fs/cgroup/");
    let size = stage.scenario.layer_size(&stage.cores).to_string();
    let layers = layers.replace("{size}", &size).replace("{workload}", cgroup);
    stage.guest.write("/tmp/layered.json", &layers)?;
    stage.guest.sh(
        "systemd-run -q --collect -u layered -p KillSignal=INT /tmp/scx_layered file:/tmp/layered.json
         until grep -qx enabled /sys/kernel/sched_ext/state; do
           systemctl -q is-active layered || { journalctl -u layered -n 20 >&2; exit 1; }
           sleep 0.3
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
