//! What a container is and asks for, whether a runtime or a manifest described it.

use std::{collections::BTreeMap, fmt};

use super::devices::Given;

use super::{
    millicores::{Limit, Millicores},
    text::printable,
};
use crate::config::{input::words, profile::is_thread_variable};

words! {
    /// From highest to lowest.
    #[derive(PartialOrd, Ord)]
    pub enum Tier {
        Critical = "critical",
        High = "high",
        Normal = "normal",
        Low = "low",
        Background = "background",
    }
}

impl Tier {
    /// Such a tier's requests are not promised, and it may borrow idle cores.
    pub fn scavenges(self) -> bool {
        self >= Self::Low
    }
}

words! {
    pub enum Placement {
        Confined = "confined",
        Grouped = "grouped",
        Open = "open",
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Qos {
    Guaranteed,
    #[default]
    Burstable,
    BestEffort,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    /// Its sandbox's, where `uid` is Kubernetes'.
    pub id: String,
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub qos: Qos,
    pub request: Millicores,
    pub priority: Priority,
    /// The RuntimeClass's handler.
    pub runtime: String,
}

/// NRI does not carry it, so on a node it comes from the API.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Priority {
    pub class: Option<String>,
    pub value: Option<i64>,
}

pub type ContainerId = String;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Container {
    pub id: ContainerId,
    pub pod: Pod,
    pub name: String,
    pub image: String,
    pub request: Millicores,
    pub limit: Option<Limit>,
    /// NVIDIA's legacy hook gave it a GPU, which any update by the runtime can take away.
    pub has_hooked_gpu: bool,
    pub devices: Vec<String>,
    /// The thread-count variables that it has.
    pub thread_variables: BTreeMap<String, String>,
}

impl Container {
    pub fn with(self, given: &Given) -> Self {
        let variables = given.env.iter().filter(|(name, _)| is_thread_variable(name));
        Self {
            has_hooked_gpu: given.has_hooked_gpu(),
            devices: given.names(),
            thread_variables: variables.map(|&(name, value)| (name.into(), value.into())).collect(),
            ..self
        }
    }
}

impl fmt::Display for Container {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&format!("{}/{}/{}", self.pod.namespace, self.pod.name, self.name)))
    }
}

#[cfg(test)]
pub fn container(name: &str, tier: &str, millicores: u32) -> Container {
    let mut container = Container {
        id: name.into(),
        pod: Pod {
            id: name.into(),
            uid: name.into(),
            namespace: "ml".into(),
            name: name.into(),
            ..Pod::default()
        },
        name: "main".into(),
        request: Millicores(millicores),
        ..Container::default()
    };
    if !tier.is_empty() {
        container = container.annotated("tier", tier);
    }
    container
}

#[cfg(test)]
impl Container {
    pub fn annotated(mut self, setting: &str, value: &str) -> Self {
        self.pod.annotations.insert(format!("{setting}.temper.nri.io"), value.into());
        self
    }

    pub fn guaranteed(mut self) -> Self {
        self.pod.qos = Qos::Guaranteed;
        self
    }
}
