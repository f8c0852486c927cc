//! Finding the pod that a user names among those on the node.

use std::collections::BTreeSet;

use crate::{
    api::{ContainerReport, ObserveQuery},
    config::input::BadInput,
    model::{text::quoted, word::nearest},
    tuning::query_for,
};

/// The arguments that name a pod, or one of its containers.
#[derive(clap::Args)]
pub struct Target {
    /// A pod on this node, as NAME or NAMESPACE/NAME
    pod: String,
    /// Its namespace, where several have such a pod
    #[arg(short, long)]
    namespace: Option<String>,
    /// One of its containers
    #[arg(short, long)]
    container: Option<String>,
}

impl Target {
    fn fault(&self, problem: String) -> BadInput {
        BadInput::new(format!("pod {}", quoted(&self.pod)), problem)
    }

    /// Returns the containers that the arguments name, oldest first. There is one at least.
    fn containers<'a>(
        &self,
        all: &'a [ContainerReport],
    ) -> Result<Vec<&'a ContainerReport>, BadInput> {
        let mut path = self.pod.splitn(3, '/');
        let (namespace, pod, container) = match (path.next(), path.next()) {
            (namespace, Some(pod)) if namespace != Some("pod") => (namespace, pod, path.next()),
            (first, second) => (None, second.or(first).unwrap_or_default(), None),
        };
        let namespace = self.namespace.as_deref().or(namespace);
        let mut found: Vec<_> = (all.iter())
            .filter(|report| {
                report.pod == pod && namespace.is_none_or(|name| report.namespace == name)
            })
            .collect();
        let namespaces: Vec<_> =
            BTreeSet::from_iter(found.iter().map(|report| report.namespace.as_str()))
                .into_iter()
                .collect();
        if found.is_empty() {
            let pods: Vec<_> =
                all.iter().map(|report| format!("{}/{}", report.namespace, report.pod)).collect();
            let names: Vec<_> = all.iter().map(|report| report.pod.as_str()).collect();
            let like = nearest(pod, &names);
            let hint = names
                .iter()
                .position(|name| *name == like)
                .map(|index| format!("; did you mean {}?", pods[index]));
            return Err(
                self.fault(format!("it is not running on this node{}", hint.unwrap_or_default()))
            );
        } else if namespaces.len() > 1 {
            return Err(
                self.fault(format!("choose its namespace with -n: {}", namespaces.join(", ")))
            );
        }
        let choice = self.choice(&found);
        found.retain(|report| {
            self.container.as_deref().or(container).is_none_or(|name| report.container == name)
        });
        if found.is_empty() { Err(choice) } else { Ok(found) }
    }

    fn choice(&self, containers: &[&ContainerReport]) -> BadInput {
        let names: Vec<_> = containers.iter().map(|report| report.container.as_str()).collect();
        self.fault(format!("choose one of its containers with -c: {}", names.join(", ")))
    }

    /// Returns the query that observes the named containers for `seconds`.
    pub fn query(&self, all: &[ContainerReport], seconds: f64) -> Result<ObserveQuery, BadInput> {
        let found = self.containers(all)?;
        let container = (found.len() == 1).then(|| found[0].container.clone());
        Ok(ObserveQuery { container, ..query_for(found[0], seconds) })
    }

    /// Returns the named container. For a pod with several, the error lists them.
    pub fn one<'a>(&self, all: &'a [ContainerReport]) -> Result<&'a ContainerReport, BadInput> {
        match self.containers(all)?[..] {
            [only] => Ok(only),
            ref several => Err(self.choice(several)),
        }
    }
}

/// Parses `--seconds`, within the range that the plugin will observe for.
pub fn parse_window(text: &str) -> Result<f64, String> {
    let query = ObserveQuery { seconds: text.parse().ok(), ..ObserveQuery::default() };
    query
        .window()
        .and(query.seconds)
        .ok_or(format!("give seconds from 0.1 to {}", ObserveQuery::MAX_SECONDS))
}
