//! The Markdown report of a run.

use std::{fmt::Write, fs, path::Path};

use anyhow::Result;
use temper_rig::table;

use crate::{
    arm::Arm,
    estimate::Estimate,
    plot,
    results::{Figure, Results, Series},
    scenario::{Scenario, TOP},
    targets,
};

pub fn write(folder: &Path, scenarios: &[Scenario], results: &Results) -> Result<()> {
    let mut text = format!(
        "# Benchmark report\n\nEach figure is a median over interleaved rounds of {} s windows, with its interval of 90% \
         confidence or more\n(from five rounds on). In the targets, a ratio above 1 is in temper's favour.\n",
        results.settings.window_seconds
    );
    let measured: Vec<_> =
        scenarios.iter().filter_map(|it| Some((it, results.scenarios.get(&it.name)?))).collect();
    write!(
        text,
        "\nSpeed beside {TOP} neighbours, where 1 is the default kernel on an idle node:\n\n{}\n",
        overview(&measured, &results.settings.arms)
    )?;
    for (scenario, series) in measured {
        let Scenario { name, about, .. } = scenario;
        plot::draw(&folder.join(format!("{name}.svg")), scenario, series)?;
        write!(
            text,
            "\n## {name}\n\n{about}. {} rounds; **{}**.\n\n![{} against the number of neighbours]({name}.svg)\n\n{}\n",
            series.rounds.len(),
            series.provenance,
            scenario.score().label(),
            figures(scenario, series),
        )?;
        if !scenario.targets.is_empty() {
            writeln!(text, "\n{}", verdicts(scenario, series))?;
        }
    }
    Ok(fs::write(folder.join("report.md"), text)?)
}

fn overview(measured: &[(&Scenario, &Series)], arms: &[Arm]) -> String {
    let names: Vec<_> = arms.iter().map(Arm::to_string).collect();
    let header: Vec<_> = ["Scenario"].into_iter().chain(names.iter().map(String::as_str)).collect();
    let rows = measured.iter().map(|(scenario, series)| {
        let cell = |&arm| {
            let speed = series.speed(scenario.score(), (arm, TOP), (Arm::Default, 0));
            speed.map(|speed| format!("{:.2}", speed.median)).unwrap_or_default()
        };
        [scenario.name.clone()].into_iter().chain(arms.iter().map(cell)).collect()
    });
    table(&header, rows)
}

fn shown(estimate: Option<Estimate>) -> String {
    estimate.map(|estimate| estimate.to_string()).unwrap_or_default()
}

fn figures(scenario: &Scenario, series: &Series) -> String {
    let loaded = scenario.figures.iter().chain(&[
        Figure::Cpu,
        Figure::NeighboursCpu,
        Figure::NeighboursWork,
    ]);
    let columns: Vec<_> =
        [(0, scenario.score())].into_iter().chain(loaded.map(|&figure| (TOP, figure))).collect();
    let title = |(index, (rung, figure)): (usize, &(usize, Figure))| match index {
        0 => format!("Idle: {}", figure.label()),
        1 => format!("{rung} neighbours: {}", figure.label()),
        _ => figure.label().into(),
    };
    let titles: Vec<_> = columns.iter().enumerate().map(title).collect();
    let header: Vec<_> = ["Arm"].into_iter().chain(titles.iter().map(String::as_str)).collect();
    let arms =
        scenario.arms.iter().filter(|&&arm| !series.values(arm, TOP, Figure::Cpu).is_empty());
    let rows = arms.map(|&arm| {
        let cell = |&(rung, figure)| shown(Estimate::of(series.values(arm, rung, figure)));
        [arm.to_string()].into_iter().chain(columns.iter().map(cell)).collect()
    });
    table(&header, rows)
}

fn verdicts(scenario: &Scenario, series: &Series) -> String {
    let rows = targets::check(scenario, series).into_iter().map(|check| {
        vec![
            check.what.clone(),
            format!("{:.2}", check.at_least),
            check.ratio.to_string(),
            shown(check.cpu_ratio),
            check.verdict(series.rounds.len()).into(),
        ]
    });
    table(&["Target", "At least", "Ratio", "In CPU time", "Verdict"], rows)
}
