//! Which mode is in force, of the several that can be asked for. Pure.

use crate::{config::Mode, kube::NodeAnnotations};

/// What can overrule the config's mode, other than a container.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Overrides {
    /// By `temper safe-mode`, or because the plugin is being removed.
    pub safe_mode: bool,
    pub annotated: NodeAnnotations,
    pub kubelet_is_static: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Regime {
    pub mode: Mode,
    pub safe: bool,
    /// Empty if it is the config's mode.
    pub reason: String,
}

impl Regime {
    /// `foreign` names a container whose cpuset something else has set.
    pub fn decide(configured: Mode, overrides: Overrides, foreign: Option<String>) -> Self {
        let Overrides { safe_mode, annotated, kubelet_is_static } = overrides;
        let regime = |mode, reason: &str| Self { mode, safe: false, reason: reason.into() };
        let safe = |reason| Self { safe: true, ..regime(Mode::Observe, reason) };
        match (annotated.mode.unwrap_or(configured), foreign) {
            _ if safe_mode => safe("safe mode is on"),
            _ if annotated.safe_mode => safe("safe mode is on, by the node's annotation"),
            (Mode::Full, _) if kubelet_is_static => {
                regime(Mode::Tiers, "the kubelet's static CPU policy sets cpusets")
            }
            (Mode::Full, Some(container)) => regime(
                Mode::Tiers,
                &format!(
                    "the kubelet's static CPU policy, another plugin or a person set the cpuset of {container}"
                ),
            ),
            (mode, _) if annotated.mode.is_some() => regime(mode, "by the node's annotation"),
            (mode, _) => regime(mode, ""),
        }
    }

    /// Whether cpusets that the plugin no longer manages get every CPU back.
    pub fn lets_go(&self) -> bool {
        self.safe || self.mode != Mode::Observe
    }
}
