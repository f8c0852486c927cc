//! The samples of a run. They are saved after each round, so that a run can be resumed.

use std::{collections::BTreeMap, fs, io::ErrorKind, path::Path};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use temper_rig::Reading;

use crate::{arm::Arm, estimate::Estimate, scenario::TOP};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Results {
    version: u32,
    pub settings: Settings,
    pub scenarios: BTreeMap<String, Series>,
}

/// What must not change in the middle of a run.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub binary_sha256: String,
    pub machine: String,
    pub window_seconds: u32,
    pub rungs: Vec<usize>,
    pub arms: Vec<Arm>,
}

impl Settings {
    /// The targets rest on the ends of the ladder. The rungs between only give the plots their shape.
    pub fn window_ms(&self, rung: usize) -> u32 {
        self.window_seconds * if [0, TOP].contains(&rung) { 1000 } else { 250 }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Series {
    pub provenance: String,
    pub cpus: usize,
    pub rounds: Vec<Vec<Sample>>,
}

#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub arm: Arm,
    #[serde(flatten)]
    pub reading: Reading,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Figure {
    Rate,
    P50,
    P90,
    P99,
    Accelerator,
    Cpu,
    NeighboursCpu,
    NeighboursWork,
}

impl Figure {
    pub fn of(self, reading: &Reading) -> f64 {
        match self {
            Self::Rate => reading.rate,
            Self::P50 => reading.p50_ms,
            Self::P90 => reading.p90_ms,
            Self::P99 => reading.p99_ms,
            Self::Accelerator => reading.accelerator_percent,
            Self::Cpu => reading.millicores,
            Self::NeighboursCpu => reading.neighbours_millicores,
            Self::NeighboursWork => reading.neighbours_rate,
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Rate => "units/s",
            Self::P50 => "p50, ms",
            Self::P90 => "p90, ms",
            Self::P99 => "p99, ms",
            Self::Accelerator => "accelerator, %",
            Self::Cpu => "CPU, m",
            Self::NeighboursCpu => "neighbours' CPU, m",
            Self::NeighboursWork => "neighbours' work/s",
        }
    }

    pub fn less_is_better(self) -> bool {
        matches!(self, Self::P50 | Self::P90 | Self::P99)
    }
}

/// An arm, and how many neighbours it has.
pub type Cell = (Arm, usize);

impl Series {
    /// Above 1 where `one` is the better, for latencies too.
    pub fn speed(&self, figure: Figure, one: Cell, other: Cell) -> Option<Estimate> {
        let (above, below) = if figure.less_is_better() { (other, one) } else { (one, other) };
        let [above, below] = [above, below].map(|(arm, rung)| self.values(arm, rung, figure));
        Estimate::of_ratio(&above, &below)
    }

    /// One for each round, so that two of these pair up.
    pub fn values(&self, arm: Arm, neighbours: usize, figure: Figure) -> Vec<f64> {
        let samples = self.rounds.iter().flatten();
        samples
            .filter(|sample| sample.arm == arm && sample.reading.neighbours == neighbours)
            .map(|sample| figure.of(&sample.reading))
            .collect()
    }
}

impl Results {
    pub fn read(file: &Path) -> Result<Option<Self>> {
        let text = match fs::read_to_string(file) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.with_context(|| format!("cannot read {}", file.display()))?,
        };
        let advice = || {
            format!("{} is not a result of this benchmark; choose another --out", file.display())
        };
        let results: Self =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).with_context(advice)?;
        ensure!(results.version == VERSION, advice());
        Ok(Some(results))
    }

    pub fn resume(file: &Path, settings: Settings) -> Result<Self> {
        let Some(earlier) = Self::read(file)? else {
            return Ok(Self { version: VERSION, settings, scenarios: BTreeMap::new() });
        };
        ensure!(
            earlier.settings == settings,
            "{} is from another build or other options; delete it, or choose another --out\n it has: {:?}\nthis run: {settings:?}",
            file.display(),
            earlier.settings
        );
        Ok(earlier)
    }

    pub fn save(&self, file: &Path) -> Result<()> {
        let partial = file.with_extension("partial");
        // A line for each sample.
        let text = serde_json::to_string(self)?.replace(r#"{"arm":"#, "\n{\"arm\":");
        fs::write(&partial, text + "\n")
            .and_then(|()| fs::rename(&partial, file))
            .with_context(|| format!("cannot write {}", file.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(window_seconds: u32) -> Settings {
        let (binary_sha256, machine) = Default::default();
        Settings { binary_sha256, machine, window_seconds, rungs: vec![0], arms: vec![Arm::Tier] }
    }

    #[test]
    fn a_run_resumes_only_with_the_same_settings() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("results.json");
        let mut results = Results::resume(&file, settings(3)).unwrap();
        let sample =
            Sample { arm: Arm::Tier, reading: Reading { rate: 7.5, ..Reading::default() } };
        results.scenarios.entry("a".into()).or_default().rounds.push(vec![sample]);
        results.save(&file).unwrap();

        let resumed = Results::resume(&file, settings(3)).unwrap();
        assert_eq!(resumed.scenarios["a"].values(Arm::Tier, 0, Figure::Rate), [7.5]);
        let refusal = Results::resume(&file, settings(4)).err().unwrap().to_string();
        assert!(refusal.contains("choose another --out"), "{refusal}");
    }
}
