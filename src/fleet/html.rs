//! The report as one page that needs no other file, no network and no script.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::report::{NodeLoss, Report, Victim};
use crate::model::text::{count, printable};

/// A chart shows this many bars, and the table has the rest.
const BARS: usize = 15;
/// A node's square is darkest when its victims lose this share of its CPUs.
const DARKEST: f64 = 0.25;
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

impl Report {
    /// Writes the page. Every name in it is escaped.
    pub fn to_html(&self) -> String {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content=(POLICY);
                    title { "CPU time lost to neighbours" }
                    style { (PreEscaped(include_str!("report.css"))) }
                }
                body {
                    h1 { "CPU time lost to neighbours" }
                    p.headline {
                        (self.headline())
                        @if !self.unanswered.is_empty() {
                            " " a href="#unanswered" { (count(self.unanswered.len(), "node")) " did not answer." }
                        }
                    }
                    @for caveat in self.caveats() { p.note { (printable(&caveat)) } }
                    @if !self.pods.is_empty() {
                        div.charts { (self.victims_chart()) (self.neighbours_chart()) }
                    }
                    (self.nodes_chart())
                    @if !self.unanswered.is_empty() { (self.unanswered_table()) }
                    @if !self.pods.is_empty() { (self.fixes_table()) }
                }
            }
        };
        page.into_string()
    }

    fn victims_chart(&self) -> Markup {
        let shown = &self.pods[..self.pods.len().min(BARS)];
        let most = shown.iter().map(|it| it.lost_cpus).fold(0.0, f64::max);
        html! {
            section {
                h2 { "Who loses most, GPU pods first" }
                p.note {
                    span.key.waiting {} "waiting for a CPU" span.key.sibling {} "beside a busy sibling"
                }
                div.bars {
                    @for victim in shown {
                        @let parts = [("waiting", victim.waiting_cpus), ("sibling", victim.lost_cpus - victim.waiting_cpus)];
                        div.name title=(printable(&victim.path())) { (name_of(victim)) }
                        (bar(&parts, most))
                    }
                }
            }
        }
    }

    fn neighbours_chart(&self) -> Markup {
        let most = self.neighbours.first().map_or(0.0, |worst| worst.lost_cpus);
        html! {
            section {
                h2 { "Who causes it" }
                p.note { span.key.cause {} "what its victims lose to it" }
                div.bars {
                    @for neighbour in self.neighbours.iter().take(BARS) {
                        @let name = printable(&neighbour.cause.to_string());
                        div.name title=(name) { (name) }
                        (bar(&[("cause", neighbour.lost_cpus)], most))
                    }
                }
            }
        }
    }

    fn nodes_chart(&self) -> Markup {
        let shade = |share: f64| format!("--depth: {:.0}%", (share / DARKEST).min(1.0) * 100.0);
        let share = |node: &NodeLoss| node.lost_cpus / node.cpus.max(1) as f64;
        html! {
            section {
                h2 { "Where" }
                p.note {
                    "A square for each node. Its victims lose: "
                    span.key.node style=(shade(0.0)) {} "nothing"
                    span.key.node style=(shade(DARKEST)) {} (format!("{:.0}% of its CPUs or more", DARKEST * 100.0))
                    span.key.silent {} "no answer"
                }
                div.nodes {
                    @for node in &self.nodes {
                        @let label = format!("{}: {:.1} of {} CPUs, mode {}", node.name, node.lost_cpus, node.cpus, node.mode);
                        span.node style=(shade(share(node))) title=(printable(&label)) {}
                    }
                    @for node in &self.unanswered { span.silent title=(printable(&node.name)) {} }
                }
            }
        }
    }

    fn unanswered_table(&self) -> Markup {
        html! {
            h2 #unanswered { "Nodes that did not answer" }
            table {
                tr { th { "Node" } th { "Why" } }
                @for node in &self.unanswered {
                    tr { td { (printable(&node.name)) } td { (printable(&node.why)) } }
                }
            }
        }
    }

    fn fixes_table(&self) -> Markup {
        html! {
            h2 { "What to change" }
            table {
                tr {
                    th { "Pod" } th { "Node" } th.number { "Uses" } th.number { "Loses" }
                    th { "Worst neighbour" } th.number { "Would gain" } th { "Fix" }
                }
                @for victim in &self.pods {
                    tr {
                        td { (name_of(victim)) }
                        td { (printable(&victim.node)) }
                        td.number { (format!("{:.2}", victim.used_cpus)) }
                        td.number { (format!("{:.2}", victim.lost_cpus)) }
                        td { (printable(&victim.worst_neighbour())) }
                        td.number { (victim.gain()) }
                        td.fix { (fix(victim)) }
                    }
                }
            }
        }
    }
}

fn name_of(victim: &Victim) -> Markup {
    html! { @if victim.has_gpu { span.gpu { "GPU" } } (printable(&victim.path())) }
}

/// Draws parts of these classes and sizes, on a scale where `most` leaves room for the figure.
fn bar(parts: &[(&str, f64)], most: f64) -> Markup {
    html! {
        div.bar {
            @for (class, cpus) in parts {
                span class=(class) style=(format!("width: {:.1}%", 70.0 * cpus / most.max(1e-9))) {}
            }
            small { (format!("{:.2} CPUs", parts.iter().map(|(_, cpus)| cpus).sum::<f64>())) }
        }
    }
}

fn fix(victim: &Victim) -> Markup {
    html! {
        details {
            summary { @for change in victim.changes() { code { (printable(&change)) } " " } }
            p { (printable(&victim.finding.evidence)) "." }
            p { "Advice: " (printable(&victim.finding.fix)) "." }
            @if let Some(rule) = &victim.rule {
                p { "The same tier by a rule: " code { (printable(&rule.to_string())) } }
            }
        }
    }
}
