//! The steps of the two ladders of neighbours.

use std::{fmt, str::FromStr};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// Every scenario has this many neighbours' pods. Those that are off the rung sleep.
pub const NEIGHBOURS: usize = 16;

/// It is written as `8` or `harsh-8`.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rung {
    /// Whether the neighbours are always busy, rather than sized after the published losses.
    pub is_harsh: bool,
    pub neighbours: usize,
}

impl Rung {
    pub const IDLE: Self = Self { is_harsh: false, neighbours: 0 };
    pub const TOP: Self = Self { is_harsh: false, neighbours: NEIGHBOURS };
    pub const HARSH: Self = Self { is_harsh: true, neighbours: NEIGHBOURS };
    pub const ENDS: [Self; 3] = [Self::IDLE, Self::TOP, Self::HARSH];
}

impl fmt::Display for Rung {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self { neighbours: 0, .. } => f.write_str("idle"),
            Self { is_harsh: true, neighbours } => write!(f, "harsh-{neighbours}"),
            Self { is_harsh: false, neighbours } => write!(f, "{neighbours}"),
        }
    }
}

impl FromStr for Rung {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let count = text.strip_prefix("harsh-");
        let neighbours = if text == "idle" { Some(0) } else { count.unwrap_or(text).parse().ok() };
        let neighbours = neighbours.filter(|&count| count <= NEIGHBOURS).with_context(|| {
            format!("{text:?} is not a rung; write idle, 8 or harsh-8, with at most {NEIGHBOURS}")
        })?;
        Ok(Self { is_harsh: count.is_some() && neighbours > 0, neighbours })
    }
}

impl TryFrom<String> for Rung {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Rung> for String {
    fn from(rung: Rung) -> Self {
        rung.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rungs_read_back_and_there_is_one_idle_rung() {
        for rung in Rung::ENDS {
            assert_eq!(rung.to_string().parse::<Rung>().unwrap(), rung);
        }
        assert_eq!(["0", "harsh-0"].map(|text| text.parse::<Rung>().unwrap()), [Rung::IDLE; 2]);
        assert!("17".parse::<Rung>().is_err() && "harsh".parse::<Rung>().is_err());
    }
}
