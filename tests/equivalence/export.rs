//! Writes data, and queries in both dialects, for `scripts/duckdb_check.py`.

use serde_json::{Value, json};

use super::choices::{Choices, Recipe};
use super::data::{Data, Flaws};
use super::query::{Generator, Purpose};
use super::sql::{Dialect, spell};

/// So many seeds in a row share their data, so that one process can answer all their queries.
const QUERIES_PER_DATA: u64 = 50;

fn spellings(sql: &str) -> Value {
    json!({ "weir": spell(sql, Dialect::Weir), "duckdb": spell(sql, Dialect::DuckDb) })
}

/// The case of one recipe. For shrinking, it comes with the subqueries, parts and rows that a recipe can name.
pub fn case(recipe: &Recipe) -> Value {
    let choices = Choices::new(recipe);
    let data = choices.seeded(!(recipe.seed / QUERIES_PER_DATA), || {
        Data::generate(&choices, choices.pick(&[Flaws::None, Flaws::NullTimes]))
    });
    let generator = Generator::new(
        &choices,
        &data,
        Purpose { is_streamed: false, emits_changes: false, windows_any_time: true, favours_time: choices.percent(25) },
    );
    let mut query = generator.query("c");
    let order = choices.part(25, || {
        let first = generator.sort_key(&choices.pick(&query.columns));
        generator.without_ties(vec![first], &query.columns)
    });
    if let Some(order) = &order {
        query.sql += &format!(" ORDER BY {order}");
    }
    let outline = choices.outline.borrow();
    json!({
        "recipe": recipe,
        "files": data.files(),
        "tables": spellings(&data.declare_tables(recipe.seed / QUERIES_PER_DATA % 3 == 2)),
        "views": spellings(&query.views),
        "query": spellings(&query.sql),
        "types": query.columns.iter().map(|column| column.kind).collect::<Vec<_>>(),
        "is_ordered": order.is_some(),
        "subqueries": outline.subqueries,
        "parts": outline.parts,
        "rows": outline.rows,
    })
}
