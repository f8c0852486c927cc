//! Pod annotations: `SETTING.temper.nri.io`, for the pod or for one container.

use crate::model::{container::Container, text::quoted, word::nearest};

const DOMAIN: &str = ".temper.nri.io";
const SETTINGS: &[&str] =
    &["tier", "profile", "threads", "placement", "cpuset", "lend-idle", "ignore"];

/// An annotation that applies to a container.
pub struct Annotation<'a> {
    /// The whole key, with its scope, for messages.
    pub key: &'a str,
    /// The value as the user wrote it.
    pub value: &'a str,
    /// Whether the key names this container, rather than the whole pod.
    pub names_container: bool,
}

/// Whether a key is in our domain, even if it is misspelled otherwise.
pub fn is_our_annotation(key: &str) -> bool {
    key.contains(DOMAIN)
}

/// Finds the most specific annotation for `setting`: by container, then `/pod`, then bare.
pub fn find<'a>(container: &'a Container, setting: &str) -> Option<Annotation<'a>> {
    let scopes = [&format!("/container.{}", container.name), "/pod", ""];
    scopes.iter().enumerate().find_map(|(rank, scope)| {
        let key = format!("{setting}{DOMAIN}{scope}");
        let (key, value) = container.pod.annotations.get_key_value(&key)?;
        Some(Annotation { key, value, names_container: rank == 0 })
    })
}

/// Returns a complaint for each key in our domain that does nothing, mostly by a typing mistake.
pub fn unknown(container: &Container) -> impl Iterator<Item = String> {
    let complain = |key: &String| {
        let (setting, scope) = key.split_once(DOMAIN)?;
        let fix = if !SETTINGS.contains(&setting) {
            format!("did you mean {}{DOMAIN}?", nearest(setting, SETTINGS))
        } else if !(["", "/pod"].contains(&scope) || scope.starts_with("/container.")) {
            "end it with /pod or /container.NAME".to_owned()
        } else {
            return None;
        };
        Some(format!("ignored {}: {fix}", quoted(key)))
    };
    // A tenant must not be able to fill the log.
    container.pod.annotations.keys().filter_map(complain).take(4)
}
