//! Deciding a container's tier and settings: rules, then annotations, then its class, then defaults.

use super::{Container, Placement, Qos, Rule, Tier, annotations};
use crate::{config::Config, input::Word};

#[derive(Clone, Debug, PartialEq)]
pub struct Treatment {
    pub tier: Tier,
    pub tier_source: TierSource,
    pub placement: Option<Placement>,
    pub lend_idle: bool,
    pub ignore: bool,
    /// Annotations and classes that were bad or refused.
    pub complaints: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum TierSource {
    #[error("by rule {0}")]
    Rule(usize),
    #[error("by annotation")]
    Annotation,
    #[error("by PriorityClass")]
    PriorityClass,
    #[error("as BestEffort")]
    BestEffort,
    #[error("by default")]
    Default,
}

impl Treatment {
    pub fn of(container: &Container, config: &Config) -> Self {
        let mut resolver =
            Resolver { container, config, complaints: annotations::unknown(container).collect() };
        let (tier, tier_source) = resolver.tier();
        Self {
            tier,
            tier_source,
            placement: resolver.setting("placement", |rule| rule.placement, |_| false),
            lend_idle: resolver
                .setting("lend-idle", |rule| rule.lend_idle, |_| false)
                .unwrap_or(false),
            ignore: resolver
                .setting("ignore", |rule| rule.ignore, |ignore| ignore)
                .unwrap_or(false),
            complaints: resolver.complaints,
        }
    }

    pub fn rests_on_priority_class(&self) -> bool {
        self.tier_source == TierSource::PriorityClass
    }
}

struct Resolver<'a> {
    container: &'a Container,
    config: &'a Config,
    complaints: Vec<String>,
}

impl Resolver<'_> {
    fn tier(&mut self) -> (Tier, TierSource) {
        let pod = &self.container.pod;
        let needs_trust = |tier| tier < Tier::Normal;
        if let Some((number, tier)) = self.by_rule(|rule| rule.tier) {
            return (tier, TierSource::Rule(number));
        }
        if let Some(tier) = self.by_annotation("tier", needs_trust) {
            return (tier, TierSource::Annotation);
        }
        if let Some(class) = pod.priority_class.as_deref()
            && let Some(tier) = tier_of_class(class)
            && (!needs_trust(tier) || self.is_trusted_with(&format!("PriorityClass {class}")))
        {
            return (tier, TierSource::PriorityClass);
        }
        if pod.qos == Qos::BestEffort && pod.namespace != "kube-system" {
            return (Tier::Background, TierSource::BestEffort);
        }
        (Tier::Normal, TierSource::Default)
    }

    fn setting<T: Word>(
        &mut self,
        name: &str,
        field: fn(&Rule) -> Option<T>,
        needs_trust: fn(T) -> bool,
    ) -> Option<T> {
        self.by_rule(field)
            .map(|(_, value)| value)
            .or_else(|| self.by_annotation(name, needs_trust))
    }

    /// The first matching rule that sets the field, and its number.
    fn by_rule<T>(&self, field: fn(&Rule) -> Option<T>) -> Option<(usize, T)> {
        let mut rules = (1..).zip(&self.config.rules);
        rules.find_map(|(number, rule)| {
            Some((number, field(rule).filter(|_| rule.matches(self.container))?))
        })
    }

    fn by_annotation<T: Word>(&mut self, name: &str, needs_trust: fn(T) -> bool) -> Option<T> {
        let value: T = annotations::read(self.container, name).unwrap_or_else(|complaint| {
            self.complaints.push(complaint);
            None
        })?;
        (!needs_trust(value)
            || self.is_trusted_with(&format!("the annotation {name}: {}", value.word())))
        .then_some(value)
    }

    fn is_trusted_with(&mut self, what: &str) -> bool {
        let trusted = self.config.trusts(&self.container.pod.namespace);
        if !trusted {
            self.complaints
                .push(format!("refused {what}: its namespace is not in trustedNamespaces"));
        }
        trusted
    }
}

fn tier_of_class(class: &str) -> Option<Tier> {
    match class {
        "system-node-critical" | "system-cluster-critical" => Some(Tier::High),
        _ => Tier::from_word(class.strip_prefix("temper-")?).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{topology::uniform, workload::container};

    fn treat(container: &Container, config: &str) -> Treatment {
        Treatment::of(container, &Config::parse(config, &uniform(4, 2)).unwrap())
    }

    #[test]
    fn rules_beat_annotations_beat_classes_beat_defaults() {
        let mut c = container("a", "", 0);
        assert_eq!(treat(&c, "").tier, Tier::Normal);
        c.pod.qos = Qos::BestEffort;
        assert_eq!(treat(&c, "").tier, Tier::Background);
        c.pod.namespace = "kube-system".into();
        assert_eq!(treat(&c, "").tier, Tier::Normal);
        c.pod.priority_class = Some("system-node-critical".into());
        assert_eq!(treat(&c, "").tier, Tier::High);
        c = c.annotated("tier", " LOW ");
        assert_eq!(treat(&c, "").tier, Tier::Low);
        assert_eq!(treat(&c, "rules: [{set: {tier: critical}}]").tier, Tier::Critical);
    }

    #[test]
    fn the_most_specific_annotation_wins() {
        let mut c = container("a", "low", 0);
        for (scope, tier) in [("pod", Tier::High), ("container.main", Tier::Critical)] {
            c.pod.annotations.insert(format!("tier.temper.nri.io/{scope}"), tier.to_string());
            c.pod
                .annotations
                .insert("tier.temper.nri.io/container.other".into(), "background".into());
            assert_eq!(treat(&c, "").tier, tier);
        }
    }

    #[test]
    fn bad_annotations_get_the_default_and_a_reason() {
        let treatment = treat(&container("a", "urgent\n", 0).annotated("teir", "high"), "");
        assert_eq!(treatment.tier, Tier::Normal);
        assert!(treatment.complaints[0].contains("did you mean tier.temper.nri.io"));
        assert!(treatment.complaints[1].contains(r#""urgent\n" is not one of critical"#));
    }

    #[test]
    fn untrusted_namespaces_can_only_step_down() {
        let config = "trustedNamespaces: [infra]";
        let mut c = container("a", "critical", 0).annotated("ignore", "true");
        c.pod.priority_class = Some("temper-high".into());
        let treatment = treat(&c, config);
        assert_eq!(
            (treatment.tier, treatment.ignore, treatment.complaints.len()),
            (Tier::Normal, false, 3)
        );
        assert_eq!(treat(&container("a", "low", 0), config).tier, Tier::Low);
    }

    #[test]
    fn a_rule_needs_all_its_conditions_and_each_setting_takes_its_first_rule() {
        let config = "rules:
- match: {namespace: [web, m*], labels: {app: x}, image: '*/onnx:*', container: main, priority: {min: 10}}
  set: {tier: critical}
- set: {tier: low, lendIdle: true}";
        let mut c = container("a", "", 0);
        c.pod.labels.insert("app".into(), "x".into());
        c.image = "example.com/ml/onnx:1".into();
        c.pod.priority = Some(10);
        let treatment = treat(&c, config);
        assert_eq!((treatment.tier, treatment.lend_idle), (Tier::Critical, true));

        let spoilers: [fn(&mut Container); 5] = [
            |c| c.pod.namespace = "other".into(),
            |c| c.pod.labels.clear(),
            |c| c.image = "onnx".into(),
            |c| c.name = "side".into(),
            |c| c.pod.priority = None,
        ];
        for spoil in spoilers {
            let mut c = c.clone();
            spoil(&mut c);
            assert_eq!(treat(&c, config).tier_source, TierSource::Rule(2));
        }
    }
}
