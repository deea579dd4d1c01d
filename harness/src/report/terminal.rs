//! The report as plain text.

use comfy_table::CellAlignment;
use comfy_table::presets::NOTHING;

use super::table::Table;
use super::{Report, ScenarioReport};

/// It ends with the verdict, which is thus the last thing on the screen.
pub fn scenario(report: &ScenarioReport) -> String {
    let mut parts = vec![format!("\n{} ({})\n{}", report.name, report.settings(), report.description)];
    if !report.runs.is_empty() {
        parts.extend(report.fault_lines().into_iter().reduce(|all, next| format!("{all}\n{next}")));
        parts.extend([report.request_table(), report.phase_table(), report.gate_table()].iter().map(draw));
    }
    if !report.notes.is_empty() {
        parts.push(report.notes.join("\n"));
    }
    parts.push(format!("{} {}: {}\n", report.verdict.word(), report.name, report.headline()));
    parts.join("\n\n")
}

pub fn summary(report: &Report) -> String {
    format!("{}\n\n{}: {}", draw(&report.summary_table()), report.verdict.word(), report.headline())
}

fn draw(table: &Table) -> String {
    let mut text = comfy_table::Table::new();
    text.load_style(NOTHING).set_header(&table.header);
    text.add_rows(table.rows.iter().map(|row| row.iter().map(|cell| &cell.text)));
    for column in text.column_iter_mut().take(table.figures.end).skip(table.figures.start) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    text.trim_fmt()
}
