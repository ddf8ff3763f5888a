//! Computes an operand once, where the meaning of an expression has it several times.
//!
//! `nullif(a, b)` means `if(a = b, NULL, a)`. Written out like that, a random `a` would have two values, and calls
//! inside calls would double in size at each level. So such an operand becomes the parameter of a lambda:
//! `transform(array(a), x -> if(x = b, NULL, x))[0]`. All others are written out, which the optimiser understands best.

use std::collections::HashSet;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::functions_nested::expr_fn::{array_element, array_transform, make_array};
use datafusion::logical_expr::expr::LambdaVariable;
use datafusion::logical_expr::{Expr, lambda, lit};

use super::{Builder, may_fail};
use crate::Result;
use crate::sql::bind::{is_random, is_subquery, written_size};

/// An operand of more operations than this is not repeated. Lowering it would change the fingerprints of jobs.
const MAX_REPEATED_SIZE: usize = 500;

/// An operand that may become a parameter.
struct Candidate {
    index: usize,
    name: String,
    /// An array of only the operand.
    array: Expr,
    parameter: Expr,
}

impl Builder<'_> {
    /// What `build` makes of `operands`, with each random or large one computed once.
    pub fn sharing(&self, operands: &[Expr], build: impl Fn(&[Expr]) -> Result<Expr>) -> Result<Expr> {
        let mut candidates = self.candidates(operands)?;
        let build_with_parameters = |candidates: &[Candidate]| {
            let mut operands = operands.to_vec();
            for candidate in candidates {
                operands[candidate.index] = candidate.parameter.clone();
            }
            build(&operands)
        };
        if !candidates.is_empty() {
            // This fails where an operand must be a constant, or has the wrong type.
            let trial = build_with_parameters(&candidates);
            candidates.retain(|candidate| trial.as_ref().is_ok_and(|body| uses(body, &candidate.parameter) > 1));
        }
        if candidates.is_empty() {
            return build(operands);
        }
        let mut body = build_with_parameters(&candidates)?;
        for Candidate { name, array, .. } in candidates {
            body = array_element(array_transform(array, lambda([name], body)), lit(1_i64));
        }
        Ok(body)
    }

    fn candidates(&self, operands: &[Expr]) -> Result<Vec<Candidate>> {
        // An aggregate's operands are of other rows than its result.
        if self.clauses.is_some() {
            return Ok(Vec::new());
        }
        let mut indices = Vec::new();
        for (index, operand) in operands.iter().enumerate() {
            let is_wanted = is_random(operand)? || written_size(operand)? > MAX_REPEATED_SIZE;
            // A later operand may stand in a branch that keeps it from failing.
            if is_wanted && (index == 0 || !may_fail(operand)) {
                indices.push(index);
            }
        }
        if indices.is_empty() {
            return Ok(Vec::new());
        }
        let mut taken = HashSet::new();
        let mut has_subquery = false;
        for operand in operands {
            operand.apply(|part| {
                has_subquery |= is_subquery(part);
                if let Expr::LambdaVariable(variable) = part {
                    taken.insert(&variable.name);
                }
                Ok(TreeNodeRecursion::Continue)
            })?;
        }
        if has_subquery {
            return Ok(Vec::new());
        }
        let names = (1..).map(|number| format!("operand #{number}")).filter(|name| !taken.contains(name));
        let mut candidates = Vec::new();
        for (index, name) in indices.into_iter().zip(names) {
            let array = make_array(vec![operands[index].clone()]);
            if let DataType::List(item) = self.type_of(&array)? {
                let parameter = Expr::LambdaVariable(LambdaVariable::new(name.clone(), Some(item)));
                candidates.push(Candidate { index, name, array, parameter });
            }
        }
        Ok(candidates)
    }
}

/// How often `parameter` stands in `expr`, once each `coalesce` has become a `CASE`.
fn uses(expr: &Expr, parameter: &Expr) -> usize {
    if expr == parameter {
        return 1;
    }
    let mut total = 0;
    let mut in_last = 0;
    let _ = expr.apply_children(|operand| {
        in_last = uses(operand, parameter);
        total += in_last;
        Ok(TreeNodeRecursion::Continue)
    });
    match expr {
        Expr::ScalarFunction(call) if call.name() == "coalesce" => 2 * total - in_last,
        _ => total,
    }
}
