//! Lists the fields of JSON and the series of a metrics page, so that two versions can be compared.
//!
//! The guest test of upgrades includes this file too.

use std::collections::BTreeSet;

use serde_json::Value;

/// Gives each leaf as its path and type, such as `.containers[].tier string`. A null has no type, so
/// it is left out.
pub fn json_fields(value: &Value) -> BTreeSet<String> {
    let below = |prefix: String, inner| {
        json_fields(inner).into_iter().map(move |rest| format!("{prefix}{rest}"))
    };
    match value {
        Value::Null => BTreeSet::new(),
        Value::Bool(_) => [" boolean".into()].into(),
        Value::Number(_) => [" number".into()].into(),
        Value::String(_) => [" string".into()].into(),
        Value::Array(items) => items.iter().flat_map(|item| below("[]".into(), item)).collect(),
        Value::Object(entries) => {
            entries.iter().flat_map(|(key, inner)| below(format!(".{key}"), inner)).collect()
        }
    }
}

/// Gives each `# TYPE` line, and each sample's name and labels without its value.
pub fn metric_series(page: &str) -> BTreeSet<String> {
    let series = |line: &str| match line.starts_with("# TYPE ") {
        true => Some(line.to_owned()),
        false => line.starts_with("temper_").then_some(line.rsplit_once(' ')?.0.to_owned()),
    };
    page.lines().filter_map(series).collect()
}
