//! How each Arrow type is laid out, and which encoder and decoder it has.

use arrow::array::ArrayRef;
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, IntervalUnit};

use super::cursor::{Decoder, Encoder, VALID};
use super::fixed::Number;
use super::{bytes, fixed, nested};
use crate::{Error, Result};

/// The plain encoding, or the ordered one for some sort options.
#[derive(Clone, Copy, Debug)]
pub(super) struct Encoding {
    pub is_ordered: bool,
    /// The first byte of a NULL.
    pub null: u8,
    /// What a value's bytes are XORed with: all ones in descending order.
    pub mask: u8,
}

impl Encoding {
    pub const PLAIN: Self = Self { is_ordered: false, null: 0, mask: 0 };

    pub fn ordered(options: SortOptions) -> Self {
        let null = if options.nulls_first { 0 } else { u8::MAX };
        let mask = if options.descending { u8::MAX } else { 0 };
        Self { is_ordered: true, null, mask }
    }
}

/// One type in one encoding.
#[derive(Clone, Debug)]
pub(super) struct Column {
    pub data_type: DataType,
    pub encoding: Encoding,
    /// The length of every value, if they all have the same.
    pub width: Option<usize>,
    pub layout: Layout,
}

#[derive(Clone, Debug)]
pub(super) enum Layout {
    Null,
    Boolean,
    Number(Number, usize),
    FixedBinary(usize),
    Text,
    Binary,
    /// A list or a map.
    List(Box<Column>),
    FixedList(Box<Column>, usize),
    Struct(Vec<Column>),
    Union(Vec<(i8, Column)>),
    /// Another way to hold the values of a simpler type, and encoded as that is.
    Converted(Box<Column>),
}

impl Layout {
    fn new(data_type: &DataType, encoding: Encoding) -> Result<Self> {
        use DataType::*;
        let child = |data_type: &DataType| Column::new(data_type, encoding);
        Ok(match data_type {
            Null => Self::Null,
            Boolean => Self::Boolean,
            FixedSizeBinary(size) => Self::FixedBinary(*size as usize),
            Utf8 | LargeUtf8 | Utf8View => Self::Text,
            Binary | LargeBinary | BinaryView => Self::Binary,
            List(element) | Map(element, _) => Self::List(child(element.data_type())?.into()),
            FixedSizeList(element, size) => Self::FixedList(child(element.data_type())?.into(), *size as usize),
            Struct(fields) => Self::Struct(fields.iter().map(|field| child(field.data_type())).collect::<Result<_>>()?),
            Union(fields, _) => {
                let variants = fields.iter().map(|(id, field)| Ok((id, child(field.data_type())?)));
                Self::Union(variants.collect::<Result<_>>()?)
            }
            LargeList(element) | ListView(element) | LargeListView(element) => {
                Self::Converted(child(&List(element.clone()))?.into())
            }
            Dictionary(_, values) => Self::Converted(child(values)?.into()),
            RunEndEncoded(_, values) => Self::Converted(child(values.data_type())?.into()),
            _ => {
                let number = match data_type {
                    Interval(IntervalUnit::DayTime | IntervalUnit::MonthDayNano) => Number::Interval,
                    _ if data_type.is_floating() => Number::Float,
                    _ if data_type.is_unsigned_integer() => Number::Unsigned,
                    _ => Number::Signed,
                };
                Self::Number(number, data_type.primitive_width().ok_or_else(|| unsupported(data_type))?)
            }
        })
    }

    fn width(&self) -> Option<usize> {
        match self {
            Self::Null => Some(0),
            Self::Boolean => Some(2),
            Self::Number(_, size) | Self::FixedBinary(size) => Some(1 + size),
            Self::Text | Self::Binary | Self::List(_) | Self::Union(_) => None,
            Self::FixedList(element, size) => Some(1 + size * element.width?),
            Self::Struct(fields) => Some(1 + fields.iter().map(|field| field.width).sum::<Option<usize>>()?),
            Self::Converted(simpler) => simpler.width,
        }
    }
}

pub(super) fn unsupported(data_type: &DataType) -> Error {
    Error::new(format!("a value of type {data_type} cannot be kept in a stream's state"))
}

impl Column {
    pub fn new(data_type: &DataType, encoding: Encoding) -> Result<Self> {
        let layout = Layout::new(data_type, encoding)?;
        Ok(Self { data_type: data_type.clone(), encoding, width: layout.width(), layout })
    }

    /// An encoder of `array`, which has this column's type.
    pub fn encoder<'a>(&self, array: &'a ArrayRef) -> Result<Box<dyn Encoder + 'a>> {
        Ok(match &self.layout {
            Layout::Null => Box::new(fixed::Nothing::default()),
            Layout::Boolean => fixed::boolean_encoder(self.encoding, array),
            Layout::Number(number, size) => fixed::number_encoder(self.encoding, *number, *size, array)?,
            Layout::FixedBinary(_) => fixed::binary_encoder(self.encoding, array),
            Layout::Text | Layout::Binary => bytes::encoder(self, array),
            _ => Box::new(nested::encode(self, array)?),
        })
    }

    /// A decoder with room for `capacity` values.
    pub fn decoder(&self, capacity: usize) -> Box<dyn Decoder + '_> {
        match &self.layout {
            Layout::Null => Box::new(fixed::Nothing::default()),
            Layout::Boolean => fixed::decoder(self, 1, capacity),
            Layout::Number(_, size) | Layout::FixedBinary(size) => fixed::decoder(self, *size, capacity),
            Layout::Text | Layout::Binary => bytes::decoder(self, capacity),
            _ => nested::decoder(self, capacity),
        }
    }

    /// The encoding of NULL.
    pub fn null(&self) -> Vec<u8> {
        let mut bytes = vec![self.encoding.null];
        match &self.layout {
            Layout::FixedList(element, size) => bytes.extend(element.null().repeat(*size)),
            Layout::Struct(fields) => bytes.extend(fields.iter().flat_map(Self::null)),
            Layout::Converted(simpler) => return simpler.null(),
            Layout::Union(variants) => {
                if let Some((id, variant)) = variants.first() {
                    bytes[0] = *id as u8 ^ self.encoding.mask;
                    bytes.extend(variant.null());
                }
            }
            _ => bytes.resize(self.width.unwrap_or(1), 0),
        }
        bytes
    }

    /// Takes one encoded value from the front of `bytes`.
    #[inline]
    pub fn split_off<'a>(&self, bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
        let length = self.width.or_else(|| self.variable_length(bytes))?;
        bytes.split_off(..length)
    }

    fn variable_length(&self, bytes: &[u8]) -> Option<usize> {
        let mut rest = bytes;
        match &self.layout {
            Layout::List(element) => _ = nested::read_list(self.encoding, element, &mut rest, |_| {})?,
            Layout::FixedList(element, size) => {
                rest.split_off_first()?;
                for _ in 0..*size {
                    element.split_off(&mut rest)?;
                }
            }
            Layout::Struct(fields) => return Some(1 + length_of_all(fields, bytes.get(1..)?)?),
            Layout::Union(variants) => {
                let id = (rest.split_off_first()? ^ self.encoding.mask) as i8;
                variants.iter().find(|variant| variant.0 == id)?.1.split_off(&mut rest)?;
            }
            Layout::Converted(simpler) => return simpler.variable_length(bytes),
            _ => _ = bytes::Form::of(self).read(self.encoding, &mut rest)?,
        }
        Some(bytes.len() - rest.len())
    }
}

/// Takes the byte that says whether a value is valid from the front of `bytes`.
#[inline]
pub(super) fn read_validity(bytes: &mut &[u8]) -> Option<bool> {
    Some(*bytes.split_off_first()? == VALID)
}

/// The length of the values of `columns` that `bytes` start with.
pub(super) fn length_of_all(columns: &[Column], bytes: &[u8]) -> Option<usize> {
    let mut rest = bytes;
    for column in columns {
        column.split_off(&mut rest)?;
    }
    Some(bytes.len() - rest.len())
}

pub(super) type Decoders<'a> = Vec<Box<dyn Decoder + 'a>>;

pub(super) fn decoders(columns: &[Column], capacity: usize) -> Decoders<'_> {
    columns.iter().map(|column| column.decoder(capacity)).collect()
}

pub(super) fn read_all(decoders: &mut Decoders, rows: &mut [&[u8]]) -> Option<()> {
    decoders.iter_mut().try_for_each(|decoder| decoder.read(rows))
}

pub(super) fn finish_all(decoders: Decoders) -> Result<Vec<ArrayRef>> {
    decoders.into_iter().map(|decoder| decoder.finish()).collect()
}
