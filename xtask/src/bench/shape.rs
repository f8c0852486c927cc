//! The shape of the node that a scenario runs on.

use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use temper_rig::Guest;

/// It is written as sockets, cores in each, and threads in each of those: `1x4x2`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Shape {
    pub sockets: usize,
    pub cores: usize,
    pub threads: usize,
}

/// The node of the published experiments.
impl Default for Shape {
    fn default() -> Self {
        Self { sockets: 1, cores: 4, threads: 2 }
    }
}

impl FromStr for Shape {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split('x').map(str::parse).collect::<Vec<_>>()[..] {
            [Ok(sockets @ 1..), Ok(cores @ 1..), Ok(threads @ 1..=2)]
                if sockets > 1 || cores > 1 =>
            {
                Ok(Self { sockets, cores, threads })
            }
            _ => bail!(
                "{text:?} is not a shape; write sockets, cores and threads, as in 2x2x2, \
                 with two cores or more in all, and one or two threads"
            ),
        }
    }
}

impl TryFrom<String> for Shape {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Shape> for String {
    fn from(Shape { sockets, cores, threads }: Shape) -> Self {
        format!("{sockets}x{cores}x{threads}")
    }
}

/// The CPUs of each of a node's cores.
pub struct Cores(pub Vec<Vec<usize>>);

/// QEMU gives siblings consecutive numbers.
impl From<Shape> for Cores {
    fn from(Shape { sockets, cores, threads }: Shape) -> Self {
        let cpus: Vec<_> = (0..sockets * cores * threads).collect();
        Self(cpus.chunks(threads).map(Vec::from).collect())
    }
}

pub fn cpu_list(cpus: &[usize]) -> String {
    cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}

impl Cores {
    pub fn of(node: &Guest) -> Result<Self> {
        let listed =
            node.sh("lscpu --online --parse=CORE,CPU | grep -v '^#' | sort -s -n -t, -k1,1")?;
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
        text.replace("{cpus}", &self.cpus().to_string())
            .replace("{cores}", &self.0.len().to_string())
            .replace("{hot}", &self.hot().to_string())
            .replace("{second-core}", &cpu_list(&self.0[1]))
    }
}
