//! Scoring a pod by one of its own Prometheus metrics, which takes no shell and no other program.

use std::{collections::BTreeMap, fmt, str::FromStr, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http_body_util::{BodyExt, Limited};
use hyper::{Request, Uri};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep_until, timeout},
};

use super::score::Score;
use crate::model::{text::quoted, word::nearest};

const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PAGE_BYTES: usize = 16 << 20;
/// A gauge is read this many times in a window.
const GAUGE_SAMPLES: u32 = 5;

/// A metric's name, and the labels that a series must have.
#[derive(Clone, Debug, PartialEq)]
pub struct Selector {
    name: String,
    labels: BTreeMap<String, String>,
}

/// Parses `name{label="value",...}` at the start of `text`, and returns what follows it too.
fn parse_series(text: &str) -> Option<(Selector, &str)> {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && !"_:".contains(c));
    let (name, mut rest) = text.split_at(end.unwrap_or(text.len()));
    let mut labels = BTreeMap::new();
    if let Some(inside) = rest.trim_start().strip_prefix('{') {
        rest = inside.trim_start();
        while !rest.starts_with('}') {
            let (label, after) = rest.split_once('=')?;
            let (value, after) = parse_quoted(after.trim_start())?;
            let is_name = label.trim().chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            labels.insert(is_name.then(|| label.trim().to_owned())?, value);
            rest = after.trim_start_matches([',', ' ']);
        }
        rest = &rest[1..];
    }
    (!name.is_empty()).then(|| (Selector { name: name.into(), labels }, rest))
}

fn parse_quoted(text: &str) -> Option<(String, &str)> {
    let (mut value, mut chars) = (String::new(), text.strip_prefix('"')?.chars());
    loop {
        value.push(match chars.next()? {
            '"' => return Some((value, chars.as_str())),
            '\\' => chars.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped })?,
            plain => plain,
        });
    }
}

impl FromStr for Selector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let whole = parse_series(text.trim()).filter(|(_, rest)| rest.is_empty());
        whole.map(|(selector, _)| selector).ok_or(r#"give NAME, or NAME{LABEL="VALUE",...}"#)
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let labels: Vec<_> = self.labels.iter().map(|(key, it)| format!("{key}={it:?}")).collect();
        f.write_str(&self.name)?;
        if labels.is_empty() { Ok(()) } else { write!(f, "{{{}}}", labels.join(",")) }
    }
}

/// The sum of the chosen series at one moment.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Reading {
    Counter(f64),
    Gauge(f64),
    /// A histogram or a summary.
    Observations {
        sum: f64,
        count: f64,
    },
}

impl Selector {
    fn read(&self, page: &str) -> Result<Reading> {
        let sample = |line| {
            let (series, rest) = parse_series(line)?;
            Some((series, rest.split_whitespace().next()?.parse::<f64>().ok()?))
        };
        let samples: Vec<_> = page.lines().map(str::trim_start).filter_map(sample).collect();
        let sum_of = |suffix: &str| {
            let chosen = samples.iter().filter(|(series, _)| {
                series.name.strip_suffix(suffix) == Some(&self.name)
                    && self.labels.iter().all(|(key, it)| series.labels.get(key) == Some(it))
            });
            chosen.map(|(_, value)| *value).reduce(|a, b| a + b)
        };
        let declared = format!("# TYPE {} ", self.name);
        let kind = page.lines().find_map(|line| line.strip_prefix(&declared)).map(str::trim);
        let counts = match kind {
            Some("counter") => true,
            Some("gauge" | "summary") => false,
            _ => ["_total", "_count", "_sum"].iter().any(|it| self.name.ends_with(it)),
        };
        Ok(match (sum_of("_sum").zip(sum_of("_count")), sum_of(""), sum_of("_total")) {
            (Some((sum, count)), _, _) => Reading::Observations { sum, count },
            (_, Some(value), _) if !counts => Reading::Gauge(value),
            (_, Some(value), _) | (_, _, Some(value)) => Reading::Counter(value),
            _ if samples.is_empty() => bail!("the page has no metrics in Prometheus's text format"),
            _ => {
                let names: Vec<_> = samples.iter().map(|(series, _)| &*series.name).collect();
                let like = nearest(&self.name, &names);
                bail!("the page has no {self}; the nearest name there is {}", quoted(like))
            }
        })
    }
}

/// Parses the address of a page of metrics.
pub fn parse_url(text: &str) -> Result<Uri, &'static str> {
    let url = text.parse::<Uri>().ok();
    url.filter(|url| {
        url.scheme_str() == Some("http") && url.host().is_some_and(|it| !it.is_empty())
    })
    .ok_or("give a plain HTTP address, such as http://10.1.2.3:8000/metrics")
}

/// A metric, where it is served, and how long each window of it is.
pub struct Metric {
    pub selector: Selector,
    pub url: Uri,
    pub window: Duration,
}

impl Metric {
    async fn fetch(&self) -> Result<String> {
        let host = self.url.host().unwrap_or_default();
        let address = (host.trim_matches(['[', ']']), self.url.port_u16().unwrap_or(80));
        let socket = TokioIo::new(TcpStream::connect(address).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
        tokio::spawn(connection);
        let request = Request::get(self.url.path_and_query().map_or("/", |it| it.as_str()))
            .header("host", format!("{host}:{}", address.1))
            .header("accept", "text/plain");
        let response = sender.send_request(request.body(String::new())?).await?;
        ensure!(response.status().is_success(), "it answered {}", response.status());
        let body = Limited::new(response.into_body(), MAX_PAGE_BYTES).collect().await;
        Ok(String::from_utf8_lossy(&body.map_err(|error| anyhow!("{error}"))?.to_bytes()).into())
    }

    /// Returns the metric's value, and the moment at which it arrived.
    async fn read(&self) -> Result<(Reading, Instant)> {
        let read = async {
            let page =
                timeout(SCRAPE_TIMEOUT, self.fetch()).await.context("it does not answer")??;
            let at = Instant::now();
            anyhow::Ok((self.selector.read(&page)?, at))
        };
        read.await.with_context(|| format!("cannot read the metric at {}", self.url))
    }

    /// Reads it once, so that a mistake shows before anything is changed.
    pub async fn check(&self) -> Result<()> {
        self.read().await.map(drop)
    }

    /// Measures one window: a counter's rate, a gauge's mean, or the mean of new observations.
    pub async fn score(&self) -> Result<Score> {
        let (first, began) = self.read().await?;
        let steps = if matches!(first, Reading::Gauge(_)) { GAUGE_SAMPLES } else { 1 };
        let (mut later, mut ended) = (Vec::new(), began);
        for step in 1..=steps {
            sleep_until(began + self.window * step / steps).await;
            let (reading, at) = self.read().await?;
            later.push(reading);
            ended = at;
        }
        score(first, &later, (ended - began).as_secs_f64())
            .with_context(|| format!("cannot score {}", self.selector))
    }
}

fn score(first: Reading, later: &[Reading], seconds: f64) -> Result<Score> {
    use Reading::{Counter, Gauge, Observations};
    const RESTARTED: &str = "it went down, so its program has restarted";
    let (value, unit) = match (first, later) {
        (Counter(before), &[Counter(after)]) => {
            ensure!(after >= before, RESTARTED);
            ((after - before) / seconds, "/s")
        }
        (Observations { sum, count }, &[Observations { sum: new_sum, count: new_count }]) => {
            ensure!(new_count >= count, RESTARTED);
            ensure!(
                new_count > count,
                "it had no observation; keep the pod under load, or raise --seconds"
            );
            ((new_sum - sum) / (new_count - count), "")
        }
        _ => {
            let value = |reading: &Reading| match (first, reading) {
                (Gauge(_), Gauge(value)) => Ok(*value),
                _ => bail!("its type has changed"),
            };
            (later.iter().map(value).sum::<Result<f64>>()? / later.len() as f64, "")
        }
    };
    ensure!(value.is_finite(), "it is {value}");
    Ok(Score { value, unit: unit.into() })
}

#[cfg(test)]
mod tests {
    use super::{Reading::*, *};

    const PAGE: &str = r#"# HELP steps_total Steps, or {what="ever"} 9
# TYPE steps counter
steps_total{model="a",note="x\"} 7"} 3 1700000000
steps_total{ model="b", } 4e0
steps_created{model="a"} 1.7e9
# TYPE vllm:latency_seconds histogram
vllm:latency_seconds_bucket{le="+Inf"} 4
vllm:latency_seconds_sum 2
vllm:latency_seconds_count 4
# TYPE served counter
served 8
# TYPE queue_count gauge
queue_count 5
"#;

    #[test]
    fn series_are_chosen_summed_and_typed() {
        let read = |selector: &str| selector.parse::<Selector>().unwrap().read(PAGE);
        for (selector, expected) in [
            ("steps_total", Counter(7.0)),
            ("steps", Counter(7.0)),
            (r#"steps_total{note="x\"} 7"}"#, Counter(3.0)),
            ("vllm:latency_seconds", Observations { sum: 2.0, count: 4.0 }),
            ("vllm:latency_seconds_count", Counter(4.0)),
            ("served", Counter(8.0)),
            ("queue_count", Gauge(5.0)),
        ] {
            assert_eq!(read(selector).unwrap(), expected, "{selector}");
        }
        assert!(read("stepz_total").unwrap_err().to_string().ends_with(r#"is "steps_total""#));
        assert!(read(r#"steps_total{model="c"}"#).is_err());
        for bad in ["", "rate(a[1m])", "a{b=c}", r#"a{b!="c"}"#, r#"a{b=~"c"}"#, r#"a{b="c""#, "é"]
        {
            assert!(bad.parse::<Selector>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_window_is_a_rate_or_a_mean_and_never_a_guess() {
        let value = |first, later: &[Reading]| score(first, later, 2.0).ok().map(|it| it.value);
        let seen = |sum, count| Observations { sum, count };
        assert_eq!(value(Counter(4.0), &[Counter(10.0)]), Some(3.0));
        assert_eq!(value(seen(1.0, 1.0), &[seen(4.0, 7.0)]), Some(0.5));
        assert_eq!(value(Gauge(9.0), &[Gauge(1.0), Gauge(2.0)]), Some(1.5));
        assert_eq!(value(Counter(4.0), &[Counter(1.0)]), None);
        assert_eq!(value(seen(1.0, 1.0), &[seen(1.0, 1.0)]), None);
        assert_eq!(value(Gauge(1.0), &[Gauge(f64::NAN)]), None);
        assert_eq!(value(Counter(1.0), &[Gauge(2.0)]), None);
    }
}
