//! A scenario's pods on a node. They live through all its rounds, frozen except while measured.

use std::fmt::Display;

use anyhow::Result;
use temper_rig::{Guest, Pod, Reading};

use crate::{
    arm,
    scenario::{Cores, Scenario},
};

pub struct Stage<'a> {
    pub guest: &'a Guest,
    pub scenario: &'a Scenario,
    pub cores: Cores,
    pub workload: Pod,
    neighbours: Vec<Pod>,
}

impl<'a> Stage<'a> {
    pub fn set_up(guest: &'a Guest, scenario: &'a Scenario) -> Result<Self> {
        arm::leave(guest)?;
        guest.remove_all_pods()?;
        guest.sh("rm -f /run/load/{progress,modelled,toil-*}")?;
        if scenario.profile.as_deref() == Some("llama-cpp") {
            guest.tiny_llama()?;
        }
        let cores = Cores::of(guest)?;
        let gpus = guest.sh("find /dev -maxdepth 1 -type c -name 'nvidia*'")?;
        let workload =
            guest.run_pod(&scenario.workload(&cores, gpus.lines().map(String::from).collect()))?;
        let neighbours = guest.run_pods(&scenario.neighbours(&cores))?;
        let stage = Self { guest, scenario, cores, workload, neighbours };
        guest.freeze(&stage.neighbours, true)?;
        guest.await_progress(stage.workload.main())?;
        guest.sh("sleep 3; touch /run/load/toil-start")?;
        guest.freeze(std::slice::from_ref(&stage.workload), true)?;
        Ok(stage)
    }

    fn neighbour_cgroups(&self) -> String {
        self.neighbours.iter().map(|pod| pod.cgroup.as_str()).collect::<Vec<_>>().join(" ")
    }

    pub fn set_on_neighbours(&self, files: &str, value: impl Display) -> Result<()> {
        let pods = self.neighbour_cgroups();
        self.guest
            .sh(&format!(
                "for pod in {pods}; do for file in $pod/{files}; do echo {value} >$file; done; done"
            ))
            .map(drop)
    }

    pub fn reset_cgroups(&self) -> Result<()> {
        let (pods, weight) =
            (self.neighbour_cgroups(), temper_rig::weight(self.cores.neighbours_request()));
        // Leaving cpu.idle resets the weight.
        self.guest
            .sh(&format!(
                "for pod in {pods}; do
                   echo max >$pod/cpu.max; echo 0 >$pod/cpu.idle; echo {weight} >$pod/cpu.weight
                 done
                 read -r all </sys/fs/cgroup/cpuset.cpus.effective
                 for pod in {pods} {}; do for file in $pod/*/cpuset.cpus; do echo $all >$file; done; done",
                self.workload.cgroup
            ))
            .map(drop)
    }

    pub fn climb(&self, rungs: &[usize], seconds: u32) -> Result<Vec<Reading>> {
        let rungs: String = rungs.iter().map(|rung| format!("--rung {rung} ")).collect();
        let (workload, neighbours) = (&self.workload.cgroup, self.neighbour_cgroups());
        let text =
            self.guest.sh(&format!("load ladder {rungs} {seconds} {workload} {neighbours}"))?;
        Ok(serde_json::from_str(&text)?)
    }
}
