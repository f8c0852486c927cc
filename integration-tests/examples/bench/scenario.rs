//! What is run, read from scenarios.yaml and scaled to the node.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use temper_rig::{ContainerSpec, Guest, Machine, PodSpec};

use crate::{arm::Arm, results::Figure, targets::Target};

pub const LADDER: [usize; 6] = [0, 1, 2, 4, 8, TOP];
pub const TOP: usize = 16;
pub const NAMESPACE: &str = "protected";
/// What all the neighbours request together, of what the workload leaves. A kubelet would admit that.
const NEIGHBOURS_PERCENT: i64 = 90;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    pub name: String,
    pub about: String,
    pub shape: Shape,
    command: String,
    request: Request,
    #[serde(default)]
    pub guaranteed: bool,
    pub tier: String,
    pub profile: Option<String>,
    pub threads: Option<String>,
    /// Their tier, if it is not `background`.
    neighbours: Option<String>,
    pub figures: Vec<Figure>,
    pub arms: Vec<Arm>,
    pub best: Arm,
    pub targets: Vec<Target>,
    #[serde(default)]
    pub quick: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Shape {
    Plain,
    Smt,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Request {
    Hot,
    Quarter,
}

pub fn all() -> Result<Vec<Scenario>> {
    serde_saphyr::from_str(include_str!("scenarios.yaml")).context("scenarios.yaml")
}

impl Shape {
    pub fn machine(self, kernel: &str) -> Machine {
        let (cores, threads) = if self == Self::Smt { (3, 2) } else { (2, 1) };
        Machine { image: "workloads", ..Machine::new(kernel, cores, threads) }
    }
}

/// The CPUs of each of a node's cores.
pub struct Cores(pub Vec<Vec<usize>>);

impl Cores {
    pub fn of(guest: &Guest) -> Result<Self> {
        let listed =
            guest.sh("lscpu --online --parse=CORE,CPU | grep -v '^#' | sort -s -n -t, -k1,1")?;
        let pairs: Vec<_> = listed.lines().filter_map(|line| line.split_once(',')).collect();
        let cores: Vec<Vec<usize>> = pairs
            .chunk_by(|one, other| one.0 == other.0)
            .map(|core| core.iter().map(|(_, cpu)| cpu.parse()).collect())
            .collect::<Result<_, _>>()?;
        ensure!(cores.len() > 1, "the benchmark needs a node with two cores or more");
        Ok(Self(cores))
    }

    pub fn cpus(&self) -> usize {
        self.0.iter().map(Vec::len).sum()
    }

    /// As many threads as there are cores to own.
    pub fn hot(&self) -> usize {
        self.0.len() - 1
    }

    pub fn fill_in(&self, text: &str) -> String {
        [("{cpus}", self.cpus()), ("{cores}", self.0.len()), ("{hot}", self.hot())]
            .iter()
            .fold(text.into(), |text: String, (name, count)| text.replace(name, &count.to_string()))
    }
}

impl Scenario {
    /// In millicores.
    pub fn request(&self, cores: &Cores) -> i64 {
        match self.request {
            Request::Hot => cores.hot() as i64 * 1000,
            Request::Quarter => cores.cpus() as i64 * 250,
        }
    }

    /// Each one's, in millicores.
    pub fn neighbours_request(&self, cores: &Cores) -> i64 {
        (cores.cpus() as i64 * 1000 - self.request(cores)) * NEIGHBOURS_PERCENT / 100 / TOP as i64
    }

    pub fn workload(&self, cores: &Cores, devices: Vec<String>) -> PodSpec {
        let mut command = cores.fill_in(&self.command);
        if command.split(' ').next().is_some_and(|program| program.ends_with(".py")) {
            command = temper_rig::python(&command);
        }
        let request = self.request(cores);
        let container = ContainerSpec {
            limit: self.guaranteed.then_some(request),
            devices,
            ..ContainerSpec::new(&command, request)
        };
        PodSpec {
            name: "workload".into(),
            namespace: Some(NAMESPACE),
            containers: vec![container],
            ..PodSpec::default()
        }
    }

    /// For scx_layered: a core for each hot thread, or the node for a workload that wants it all.
    pub fn layer_size(&self, cores: &Cores) -> usize {
        match self.request {
            Request::Hot => cores.0[1..].concat().len(),
            Request::Quarter => cores.cpus(),
        }
    }

    /// Two of them fill the node.
    pub fn neighbours(&self, cores: &Cores) -> Vec<PodSpec> {
        let tier = self.neighbours.as_deref().unwrap_or("background");
        let neighbour = |number| {
            let load = format!("toil {} {number}", cores.cpus().div_ceil(2));
            ContainerSpec::new(&load, self.neighbours_request(cores))
                .in_pod(&format!("neighbour-{number}"), tier)
        };
        (0..TOP).map(neighbour).collect()
    }

    pub fn score(&self) -> Figure {
        self.figures.first().copied().unwrap_or(Figure::Rate)
    }

    /// Every arm takes every place in turn, and has different arms before it.
    pub fn arms_in_round(&self, round: usize) -> Vec<Arm> {
        let mut arms = self.arms.clone();
        arms.rotate_left(round % self.arms.len().max(1));
        if round % 2 == 1 {
            arms.reverse();
        }
        arms
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_scenario_has_the_arms_that_its_targets_need() {
        let scenarios = all().unwrap();
        assert_eq!(scenarios.len(), 11);
        for scenario in scenarios {
            for arm in [Arm::Default, Arm::Tier, scenario.best] {
                assert!(scenario.arms.contains(&arm), "{} lacks {arm}", scenario.name);
            }
            assert_eq!(scenario.arms.contains(&Arm::Profile), scenario.profile.is_some());
        }
    }

    #[test]
    fn every_scenario_is_judged_against_the_other_arms() {
        for Scenario { name, targets, .. } in all().unwrap() {
            let judges = |target: &Target| matches!(target, Target::Rivals | Target::Boundary);
            assert!(targets.iter().any(judges), "{name}");
        }
    }

    #[test]
    fn every_scenario_fits_its_node() {
        let cores = Cores(vec![vec![0], vec![1]]);
        for scenario in all().unwrap() {
            let pods = [vec![scenario.workload(&cores, Vec::new())], scenario.neighbours(&cores)];
            let requests = pods.iter().flatten().map(|pod| pod.containers[0].request);
            assert!((1800..=2000).contains(&requests.sum::<i64>()), "{}", scenario.name);
        }
    }

    #[test]
    fn the_published_node_gets_the_published_workload() {
        let cores = Cores((0..4).map(|core| vec![core, core + 4]).collect());
        let onnx = all().unwrap().into_iter().find(|scenario| scenario.name == "c-onnx").unwrap();
        let container = &onnx.workload(&cores, Vec::new()).containers[0];
        assert!(container.load.ends_with("/onnx_server.py 3"));
        assert_eq!((container.request, container.limit), (3000, Some(3000)));
    }
}
