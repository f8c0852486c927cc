//! The operator's rules: which containers, and what to set on them.

use std::ops::RangeInclusive;

use wildmatch::WildMatch;

use super::{
    input::{Fault, yaml::Node},
    profile::parse_thread_count,
};
use crate::model::container::{Container, Placement, Tier};

#[derive(Clone, Debug)]
pub struct Rule {
    selector: Selector,
    pub tier: Option<Tier>,
    pub profile: Option<String>,
    pub threads: Option<u32>,
    pub placement: Option<Placement>,
    pub lend_idle: Option<bool>,
    pub ignore: Option<bool>,
}

/// Every condition that is given must hold.
#[derive(Clone, Debug, Default)]
struct Selector {
    namespace: Patterns,
    labels: Vec<(String, String)>,
    priority_class: Patterns,
    priority: Option<RangeInclusive<i64>>,
    container: Patterns,
    image: Patterns,
}

/// Any of some globs; or anything at all, when there is no list.
#[derive(Clone, Debug, Default)]
struct Patterns(Option<Vec<WildMatch>>);

impl Patterns {
    fn read(node: &Node, key: &str) -> Result<Self, Fault> {
        node.read(key, |node| Ok(node.texts()?.into_iter().map(WildMatch::new).collect())).map(Self)
    }

    fn admit(&self, value: Option<&str>) -> bool {
        let any = |globs: &Vec<WildMatch>| {
            value.is_some_and(|value| globs.iter().any(|glob| glob.matches(value)))
        };
        self.0.as_ref().is_none_or(any)
    }
}

impl Rule {
    pub fn read(node: &Node) -> Result<Self, Fault> {
        node.allow_only(&["match", "set"])?;
        refuse_blanks(node)?;
        let nothing =
            || node.fault("this rule sets nothing; add, for example, \"set: {tier: high}\"");
        let set = node.get("set").ok_or_else(nothing)?;
        set.allow_only(&["tier", "profile", "threads", "placement", "lendIdle", "ignore"])?;
        Ok(Self {
            selector: node.read("match", Selector::read)?.unwrap_or_default(),
            tier: set.read("tier", Node::word)?,
            profile: set.string_at("profile")?,
            threads: set.read("threads", |node| node.parse_with(parse_thread_count))?,
            placement: set.read("placement", Node::word)?,
            lend_idle: set.read("lendIdle", Node::word)?,
            ignore: set.read("ignore", Node::word)?,
        })
    }

    pub fn names_container(&self) -> bool {
        self.selector.container.0.is_some() || self.selector.image.0.is_some()
    }

    pub fn matches(&self, container: &Container) -> bool {
        let (selector, pod) = (&self.selector, &container.pod);
        let in_range = |range: &RangeInclusive<i64>| {
            pod.priority.value.is_some_and(|priority| range.contains(&priority))
        };
        selector.namespace.admit(Some(&pod.namespace))
            && selector.labels.iter().all(|(key, value)| pod.labels.get(key) == Some(value))
            && selector.priority_class.admit(pod.priority.class.as_deref())
            && selector.priority.as_ref().is_none_or(in_range)
            && selector.container.admit(Some(&container.name))
            && selector.image.admit(Some(&container.image))
    }
}

impl Selector {
    fn read(node: &Node) -> Result<Self, Fault> {
        node.allow_only(&[
            "namespace",
            "labels",
            "priorityClass",
            "priority",
            "container",
            "image",
        ])?;
        refuse_blanks(node)?;
        Ok(Self {
            namespace: Patterns::read(node, "namespace")?,
            labels: node.read("labels", Node::pairs)?.unwrap_or_default(),
            priority_class: Patterns::read(node, "priorityClass")?,
            priority: node.read("priority", Node::range)?,
            container: Patterns::read(node, "container")?,
            image: Patterns::read(node, "image")?,
        })
    }
}

/// Read as absent, a condition that a template left blank would match every container.
fn refuse_blanks(node: &Node) -> Result<(), Fault> {
    match node.entries()?.iter().find(|entry| entry.value.is_null()) {
        Some(blank) => Err(Fault::new(
            blank.line,
            format!("{} has no value; give one, or remove it", blank.key),
        )),
        None => Ok(()),
    }
}
