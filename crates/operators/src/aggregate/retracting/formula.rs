//! The aggregate functions whose results follow from a count and some sums.

use arrow::datatypes::DataType;

/// What is summed over the rows. The numbers are indices of a call's arguments.
#[derive(Clone, Copy)]
pub enum Term {
    Value(usize),
    Product(usize, usize),
}

const VALUES: &[Term] = &[Term::Value(0)];
const SQUARES: &[Term] = &[Term::Value(0), Term::Product(0, 0)];
const PRODUCTS: &[Term] = &[Term::Value(0), Term::Value(1), Term::Product(0, 1)];
const REGRESSION: &[Term] =
    &[Term::Value(0), Term::Value(1), Term::Product(0, 0), Term::Product(0, 1), Term::Product(1, 1)];

/// What the terms of one or more rows come to. In a regression the first argument is `y`, and the second is `x`.
#[derive(Default)]
pub struct Moments {
    pub count: f64,
    pub sums: [f64; 2],
    /// For two arguments, the sum of the products of their deviations from their means.
    pub co_moments: [[f64; 2]; 2],
}

impl Moments {
    fn mean(&self, argument: usize) -> f64 {
        self.sums[argument] / self.count
    }

    fn of_population(&self, first: usize, second: usize) -> f64 {
        self.co_moments[first][second] / self.count
    }

    fn of_sample(&self, first: usize, second: usize) -> Option<f64> {
        (self.count > 1.0).then(|| self.co_moments[first][second] / (self.count - 1.0))
    }

    fn slope(&self) -> Option<f64> {
        let variance = self.of_population(1, 1);
        (self.count > 1.0 && variance != 0.0).then(|| self.of_population(0, 1) / variance)
    }

    fn determination(&self) -> Option<f64> {
        let covariance = self.of_population(0, 1);
        let variances = [self.of_population(0, 0), self.of_population(1, 1)];
        (self.count > 1.0 && !variances.contains(&0.0)).then(|| covariance * covariance / (variances[0] * variances[1]))
    }
}

/// How a result follows from the rows in which no argument is NULL. With no such rows, all but a count are NULL.
#[derive(Clone, Copy)]
pub enum Formula {
    Count,
    /// A sum of integers or decimals of this many bytes. It wraps, but the dialect makes it too wide for that.
    IntegerSum(usize),
    /// Whether all values are true, which the number of true ones tells.
    All,
    Any,
    Floating(&'static [Term], fn(&Moments) -> Option<f64>),
}

impl Formula {
    /// For DataFusion's function of this `name`. The terms of each are a part of the stored layout.
    pub fn of(name: &str, arguments: &[&DataType]) -> Option<Self> {
        use DataType::{Boolean, Decimal128, Decimal256, Float64, Int64};
        Some(match (name, arguments) {
            ("count", _) => Self::Count,
            ("sum", [integer @ (Int64 | Decimal128(..) | Decimal256(..))]) => {
                Self::IntegerSum(integer.primitive_width()?)
            }
            ("bool_and" | "min", [Boolean]) => Self::All,
            ("bool_or" | "max", [Boolean]) => Self::Any,
            ("sum", [Float64]) => Self::Floating(VALUES, |it| Some(it.sums[0])),
            ("avg", [Float64]) => Self::Floating(VALUES, |it| Some(it.mean(0))),
            ("var", [Float64]) => Self::Floating(SQUARES, |it| it.of_sample(0, 0)),
            ("var_pop", [Float64]) => Self::Floating(SQUARES, |it| Some(it.of_population(0, 0))),
            ("stddev", [Float64]) => Self::Floating(SQUARES, |it| it.of_sample(0, 0).map(f64::sqrt)),
            ("stddev_pop", [Float64]) => Self::Floating(SQUARES, |it| Some(it.of_population(0, 0).sqrt())),
            ("covar_samp", [Float64, Float64]) => Self::Floating(PRODUCTS, |it| it.of_sample(0, 1)),
            ("covar_pop", [Float64, Float64]) => Self::Floating(PRODUCTS, |it| Some(it.of_population(0, 1))),
            (_, [Float64, Float64]) => Self::Floating(REGRESSION, regression(name)?),
            _ => return None,
        })
    }

    /// The width of the integer that it sums.
    pub fn integer_bytes(self) -> usize {
        match self {
            Self::IntegerSum(bytes) => bytes,
            Self::All | Self::Any => size_of::<i64>(),
            Self::Count | Self::Floating(..) => 0,
        }
    }

    pub fn terms(self) -> &'static [Term] {
        match self {
            Self::Floating(terms, _) => terms,
            _ => &[],
        }
    }
}

fn regression(name: &str) -> Option<fn(&Moments) -> Option<f64>> {
    Some(match name {
        "regr_avgy" => |it| Some(it.mean(0)),
        "regr_avgx" => |it| Some(it.mean(1)),
        "regr_syy" => |it| Some(it.co_moments[0][0]),
        "regr_sxy" => |it| Some(it.co_moments[0][1]),
        "regr_sxx" => |it| Some(it.co_moments[1][1]),
        "regr_slope" => Moments::slope,
        "regr_intercept" => |it| Some(it.mean(0) - it.slope()? * it.mean(1)),
        "regr_r2" => Moments::determination,
        _ => return None,
    })
}
