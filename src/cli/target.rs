//! Finding the pod that a user names among those on the node.

use std::collections::BTreeSet;

use crate::{
    api::{ContainerReport, ObserveQuery},
    config::input::{BadInput, Fault},
    model::{text::quoted, word::nearest},
};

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
        Fault::new(None, problem).within(format!("pod {}", quoted(&self.pod)))
    }

    /// Oldest first, and never empty.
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

    pub fn question(
        &self,
        all: &[ContainerReport],
        seconds: f64,
    ) -> Result<ObserveQuery, BadInput> {
        let found = self.containers(all)?;
        let container = (found.len() == 1).then(|| found[0].container.clone());
        Ok(ObserveQuery { container, ..about(found[0], seconds) })
    }

    pub fn one<'a>(&self, all: &'a [ContainerReport]) -> Result<&'a ContainerReport, BadInput> {
        match self.containers(all)?[..] {
            [only] => Ok(only),
            ref several => Err(self.choice(several)),
        }
    }
}

pub fn about(report: &ContainerReport, seconds: f64) -> ObserveQuery {
    ObserveQuery {
        namespace: Some(report.namespace.clone()),
        pod: Some(report.pod.clone()),
        container: Some(report.container.clone()),
        seconds: Some(seconds),
    }
}

pub fn parse_window(text: &str) -> Result<f64, String> {
    let question = ObserveQuery { seconds: text.parse().ok(), ..ObserveQuery::default() };
    question
        .window()
        .and(question.seconds)
        .ok_or(format!("give seconds from 0.1 to {}", ObserveQuery::MAX_SECONDS))
}
