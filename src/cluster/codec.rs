//! Lets weir's scans and functions travel in a plan.

use std::sync::Arc;

use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{AggregateUDF, ScalarUDF};
use datafusion::physical_plan::ExecutionPlan;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};

use super::shard_exec::ShardExec;
use super::wire::{encode_error, from_json, to_json};
use crate::Error;
use crate::sql::Portable;

/// Starts each node that weir encodes. No message of Ballista's starts with a zero.
const PREFIX: &[u8] = concat!("\0weir ", env!("CARGO_PKG_VERSION"), "\n").as_bytes();

fn append_json(value: &impl serde::Serialize, out: &mut Vec<u8>) -> Result<()> {
    out.extend(to_json(value)?);
    Ok(())
}

#[derive(Debug, Default)]
pub struct Codec(BallistaPhysicalExtensionCodec);

impl PhysicalExtensionCodec for Codec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        match (bytes.strip_prefix(PREFIX), inputs) {
            (Some(task), [shards]) => {
                let task = from_json(task).map_err(encode_error)?;
                Ok(ShardExec::over(Arc::new(task), shards.clone()))
            }
            _ if bytes.starts_with(&[0]) => Err(encode_error(Error::new("the cluster runs another version of weir"))),
            _ => self.0.try_decode(bytes, inputs, context, converter),
        }
    }

    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        out: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        match node.downcast_ref::<ShardExec>() {
            Some(shard) => {
                out.extend(PREFIX);
                append_json(&*shard.task, out)
            }
            None => self.0.try_encode(node, out, converter),
        }
    }

    fn try_decode_udf(&self, name: &str, bytes: &[u8]) -> Result<Arc<ScalarUDF>> {
        Ok(from_json::<Portable>(bytes)?.scalar(name)?)
    }

    fn try_encode_udf(&self, function: &ScalarUDF, out: &mut Vec<u8>) -> Result<()> {
        append_json(&Portable::of_scalar(function)?, out)
    }

    fn try_decode_udaf(&self, name: &str, bytes: &[u8]) -> Result<Arc<AggregateUDF>> {
        Ok(from_json::<Portable>(bytes)?.aggregate(name)?)
    }

    fn try_encode_udaf(&self, function: &AggregateUDF, out: &mut Vec<u8>) -> Result<()> {
        append_json(&Portable::of_aggregate(function), out)
    }
}
