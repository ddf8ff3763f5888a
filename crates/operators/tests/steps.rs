//! Stateless steps.

use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray, RecordBatch};
use arrow::datatypes::Int64Type;
use datafusion_expr::Operator::{Divide, Gt};
use datafusion_physical_expr::expressions::{BinaryExpr, lit};
use fastrand::Rng;
use weir_operators::{Step, Steps};

use crate::harness::{INT, Row, column, schema, to_batch, to_rows};

#[test]
fn a_row_that_fails_costs_only_itself() {
    let numbers = schema(&[INT]);
    let steps = Steps(vec![
        Step::Project(vec![Arc::new(BinaryExpr::new(lit(12_i64), Divide, column(0)))], numbers.clone()),
        Step::Filter(Arc::new(BinaryExpr::new(column(0), Gt, lit(3_i64)))),
    ]);
    for seed in 0..50 {
        let mut rng = Rng::with_seed(seed);
        let divisors: Vec<i64> = (0..rng.usize(..40)).map(|_| rng.i64(0..6)).collect();
        let batch = to_batch(&numbers, divisors.iter().map(|&divisor| vec![Some(divisor)]));
        let failing: Vec<usize> = (0..divisors.len()).filter(|&row| divisors[row] == 0).collect();
        let passing: Vec<u32> =
            (0..divisors.len() as u32).filter(|&row| (1..=3).contains(&divisors[row as usize])).collect();
        let quotients: Vec<Row> = passing.iter().map(|&row| vec![Some(12 / divisors[row as usize])]).collect();

        let applied = steps.apply(&batch).unwrap();
        assert_eq!(applied.failures.iter().map(|failure| failure.row).collect::<Vec<_>>(), failing);
        assert_eq!(to_rows(&[applied.rows]), quotients);

        let selection = steps.select(&batch).unwrap();
        assert_eq!(selection.origins, passing);
        assert_eq!(to_rows(&[selection.rows]), quotients);
    }
}

#[test]
fn arrays_are_unnested_side_by_side() {
    let lists = |rows: [Option<Vec<Option<i64>>>; 3]| -> ArrayRef {
        Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(rows))
    };
    let long = lists([Some(vec![Some(1), Some(2)]), Some(vec![]), None]);
    let short = lists([Some(vec![Some(3)]), Some(vec![]), None]);
    let batch = RecordBatch::try_from_iter([("long", long), ("short", short)]).unwrap();
    let unnest = |keeps_nulls| {
        let step = Step::Unnest { lists: vec![0, 1], keeps_nulls, schema: schema(&[INT, INT]) };
        Steps(vec![step]).select(&batch).unwrap()
    };
    assert_eq!(to_rows(&[unnest(false).rows]), [[Some(1), Some(3)], [Some(2), None]]);
    assert_eq!(to_rows(&[unnest(true).rows]), [[Some(1), Some(3)], [Some(2), None], [None, None]]);
    assert_eq!(unnest(true).origins, [0, 0, 2]);
}
