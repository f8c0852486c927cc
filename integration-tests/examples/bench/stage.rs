//! A scenario's pods on a node. They live through all its rounds, frozen except while measured.

use std::{fmt::Display, time::Duration};

use anyhow::Result;
use temper_rig::{Guest, Pod, Reading};

use crate::{
    arm,
    results::Settings,
    scenario::{Cores, Scenario, Shape},
};

pub const BURSTABLE: &str = "/sys/fs/cgroup/kubepods/burstable";

pub struct Stage<'a> {
    pub guest: &'a Guest,
    pub scenario: &'a Scenario,
    pub cores: Cores,
    pub workload: Pod,
    pub models_smt: bool,
    neighbours: Vec<Pod>,
    burstable_weight: i64,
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
        let models_smt = guest.is_virtual() && scenario.shape == Shape::Smt;
        // As the kubelet works it out. The sum of small pods' rounded weights is a third more.
        let own = if scenario.guaranteed { 0 } else { scenario.request(&cores) };
        let burstable_weight =
            temper_rig::weight(own + scenario.neighbours_request(&cores) * neighbours.len() as i64);
        let stage =
            Self { guest, scenario, cores, workload, models_smt, neighbours, burstable_weight };
        stage.reset_cgroups()?;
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
        let (pods, weight) = (
            self.neighbour_cgroups(),
            temper_rig::weight(self.scenario.neighbours_request(&self.cores)),
        );
        // Leaving cpu.idle resets the weight.
        self.guest
            .sh(&format!(
                "for pod in {pods}; do
                   echo max >$pod/cpu.max; echo 0 >$pod/cpu.idle; echo {weight} >$pod/cpu.weight
                 done
                 echo 0 >{BURSTABLE}/cpu.idle; echo {} >{BURSTABLE}/cpu.weight
                 read -r all </sys/fs/cgroup/cpuset.cpus.effective
                 for pod in {pods} {}; do for file in $pod/{{.,*}}/cpuset.cpus; do echo $all >$file; done; done",
                self.burstable_weight, self.workload.cgroup
            ))
            .map(drop)
    }

    /// A line for each container, that ends in `ID/cpuset.cpus:CPUS`.
    pub fn cpusets(&self) -> Result<String> {
        self.guest.sh("cd /sys/fs/cgroup/kubepods; grep -r --include cpuset.cpus .")
    }

    /// By its pod's cpuset, which leaves the container's to the plugin.
    pub fn confine_workload(&self, cpus: &str) -> Result<()> {
        self.guest.sh(&format!("echo {cpus} >{}/cpuset.cpus", self.workload.cgroup)).map(drop)
    }

    pub fn climb(&self, settings: &Settings, warm_up: Duration) -> Result<Vec<Reading>> {
        let rung = |&rung| format!("--rung {rung} --window-ms {} ", settings.window_ms(rung));
        let rungs: String = settings.rungs.iter().map(rung).collect();
        let (workload, neighbours) = (&self.workload.cgroup, self.neighbour_cgroups());
        // No arm may delay the readings, and in the SMT model the first core would.
        let text = self.guest.sh(&format!(
            "exec chrt -f 1 taskset -c {} load ladder {rungs} --warm-up-ms {} {workload} {neighbours}",
            self.cores.0.concat().last().unwrap_or(&0),
            warm_up.as_millis()
        ))?;
        Ok(serde_json::from_str(&text)?)
    }
}
