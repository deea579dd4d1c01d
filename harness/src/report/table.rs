//! The tables that the terminal, the page and Markdown all show.

use std::ops::Range;

use super::{Report, ScenarioReport, Verdict};
use crate::gate::Unit;

pub struct Table {
    pub header: Vec<String>,
    pub rows: Vec<Vec<Cell>>,
    /// The columns that hold figures.
    pub figures: Range<usize>,
}

pub struct Cell {
    pub text: String,
    /// Set where the cell gives a verdict.
    pub passed: Option<bool>,
}

fn cell(text: impl ToString) -> Cell {
    Cell { text: text.to_string(), passed: None }
}

fn figure((unit, value): (Unit, Option<f64>)) -> Cell {
    cell(value.map_or("-".to_owned(), |value| unit.show(value)))
}

impl ScenarioReport {
    /// Each gate, with the runs side by side.
    pub(super) fn gate_table(&self) -> Table {
        let rows = self.judged_gates().iter().enumerate().map(|(index, gate)| {
            let results = self.runs.iter().map(|run| {
                let gate = &run.gates[index];
                Cell { text: format!("{} {}", gate.word(), gate.shown), passed: Some(gate.passed) }
            });
            [cell(gate.scope()), cell(&gate.gate)].into_iter().chain(results).collect()
        });
        let arms = self.runs.iter().map(|run| run.arm.to_string());
        let header: Vec<_> = ["phase", "gate"].map(String::from).into_iter().chain(arms).collect();
        Table { figures: 0..0, header, rows: rows.collect() }
    }

    /// Each phase, with one row for each run.
    pub(super) fn phase_table(&self) -> Table {
        let mut rows = Vec::new();
        for (index, phase) in self.phases.iter().enumerate() {
            for (nth, run) in self.runs.iter().enumerate() {
                let figures = &run.phases[index];
                let shown = [
                    (Unit::Share, figures.all.success),
                    (Unit::Share, figures.all.shed),
                    (Unit::Share, figures.all.errors),
                    (Unit::Seconds, figures.all.p50),
                    (Unit::Seconds, figures.all.p99),
                    (Unit::Share, figures.all.memory_hits),
                    (Unit::PerSecond, figures.backend_rate),
                    (Unit::Count, figures.backend_in_flight),
                    (Unit::Seconds, figures.lag_max),
                ]
                .map(figure);
                let name = if nth == 0 { &*phase.name } else { "" };
                rows.push([cell(name), cell(run.arm)].into_iter().chain(shown).collect());
            }
        }
        let header = [
            "phase",
            "run",
            "success",
            "shed",
            "errors",
            "p50",
            "p99",
            "memory hits",
            "backend",
            "in flight",
            "most lag",
        ];
        Table { figures: 2..header.len(), header: header.map(String::from).into(), rows }
    }

    /// Each phase, with one row for each run and kind of request.
    pub(super) fn request_table(&self) -> Table {
        let mut rows = Vec::new();
        for (index, phase) in self.phases.iter().enumerate() {
            let mut name = Some(&*phase.name);
            for run in &self.runs {
                for (request, figures) in &run.phases[index].by_request {
                    let labels = [cell(name.take().unwrap_or_default()), cell(run.arm), cell(request)];
                    let shown = [
                        (Unit::Share, figures.success),
                        (Unit::Seconds, figures.p50),
                        (Unit::Seconds, figures.p99),
                    ];
                    let statuses =
                        figures.statuses.iter().map(|(status, count)| format!("{status}: {count}"));
                    let statuses = cell(statuses.collect::<Vec<_>>().join(", "));
                    rows.push(labels.into_iter().chain(shown.map(figure)).chain([statuses]).collect());
                }
            }
        }
        let header = ["phase", "run", "request", "success", "p50", "p99", "statuses"];
        Table { header: header.map(String::from).into(), rows, figures: 3..6 }
    }
}

impl Report {
    /// One row for each scenario.
    pub(super) fn summary_table(&self) -> Table {
        let rows = self.scenarios.iter().map(|scenario| {
            let passed = Some(scenario.verdict == Verdict::Passed);
            let verdict = Cell { text: scenario.verdict.word().to_owned(), passed };
            vec![cell(&scenario.name), verdict, cell(scenario.headline())]
        });
        let header = ["scenario", "verdict", "gates"].map(String::from);
        Table { figures: 0..0, header: header.into(), rows: rows.collect() }
    }
}
