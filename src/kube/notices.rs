//! What a pod's owner should be told. Pure.

use crate::{
    config::Mode,
    model::text::printable,
    monitor::{Finding, FindingKind, PlacedContainer},
    policy::settings::Basis,
};

/// The API takes 1 KiB.
const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Debug, PartialEq)]
pub struct Notice {
    pub reason: &'static str,
    pub is_warning: bool,
    pub message: String,
    /// It is news when this changes.
    pub gist: String,
}

fn notice(reason: &'static str, is_warning: bool, message: &str) -> Notice {
    let mut message = printable(message);
    message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
    Notice { reason, is_warning, gist: message.clone(), message }
}

pub fn about<'a>(
    placed: &PlacedContainer,
    mode: Mode,
    lasting: impl Iterator<Item = &'a Finding>,
) -> Vec<Notice> {
    let (settings, assignment) = (&placed.resolved.settings, &placed.assignment);
    let name = &placed.resolved.container.name;
    let prefix = if mode == Mode::Observe {
        format!("{name} (not enforced, in mode observe)")
    } else {
        name.clone()
    };
    let mut notices = Vec::new();

    // An Event for every ordinary pod in a cluster would be noise.
    if !matches!(settings.tier_basis, Basis::Default | Basis::BestEffort)
        || settings.profile.is_some()
    {
        let owning = if assignment.owned.is_empty() {
            String::new()
        } else {
            format!(", owning CPUs {}", assignment.owned)
        };
        let profile = settings
            .fitted()
            .map(|profile| format!(", profile {}", profile.name))
            .unwrap_or_default();
        let (tier, basis, placement) = (settings.tier, settings.tier_basis, assignment.placement);
        notices.push(notice(
            "CPUPlaced",
            false,
            &format!("{prefix}: {tier} {basis}, {placement}{owning}{profile}"),
        ));
    }
    if let Some(demotion) = &assignment.demotion {
        notices.push(notice(
            "CPUDemoted",
            true,
            &format!("{prefix}: {}; {}", demotion.cause, demotion.advice()),
        ));
    }
    if !settings.complaints.is_empty() {
        notices.push(notice(
            "CPUSettingRefused",
            true,
            &format!("{name}: {}", settings.complaints.join("; ")),
        ));
    }
    let findings = lasting.filter(|finding| {
        ![FindingKind::Demoted, FindingKind::NoContention].contains(&finding.kind)
    });
    notices.extend(findings.map(|Finding { kind, evidence, fix }| Notice {
        gist: kind.to_string(),
        ..notice("CPUFinding", true, &format!("{name}: {kind}: {evidence}; {fix}"))
    }));
    notices
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::container::container, monitor::placed_alone};

    #[test]
    fn only_what_is_out_of_the_ordinary_is_told() {
        let reasons = |container, kind| {
            let finding = Finding { kind, evidence: "é".repeat(999), fix: String::new() };
            let notices = about(&placed_alone(container), Mode::Full, [&finding].into_iter());
            assert!(notices.iter().all(|notice| notice.message.len() <= MAX_MESSAGE_BYTES));
            notices.iter().map(|notice| notice.reason).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(reasons(container("a", "", 100), FindingKind::NoContention), "");
        assert_eq!(
            reasons(container("a", "urgent", 100), FindingKind::Throttled),
            "CPUSettingRefused CPUFinding"
        );
        assert_eq!(
            reasons(container("a", "critical", 8000), FindingKind::Demoted),
            "CPUPlaced CPUDemoted"
        );
    }
}
