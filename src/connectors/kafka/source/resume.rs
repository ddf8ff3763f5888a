//! Whether the offsets that a job has are those of the topic that is at its address now.
//!
//! An offset means something in one log only. The topic may be another, be on another cluster, or have been deleted
//! and made again, so the last record that was read of each partition is read again and compared.

use std::collections::BTreeMap;

use rdkafka::Offset;
use rdkafka::error::KafkaResult;

use super::brokers::Brokers;
use super::partition::PartitionReader;
use super::position::Fingerprint;
use crate::connectors::kafka::client::TIMEOUT;

/// A topic as the brokers have it now.
pub struct Survey {
    pub cluster: Option<String>,
    /// Where each partition begins and ends.
    pub firsts: Vec<i64>,
    pub ends: Vec<i64>,
    /// For each partition that has been read, the record that stands where its last one stood.
    pub last_records: BTreeMap<i32, Fingerprint>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Evidence {
    SameLog,
    OtherLog,
    /// No record was read, or retention or compaction has removed it.
    None,
}

impl Survey {
    /// `None` if there is no such topic. With `from_end`, a partition that is not among the `known` counts as read.
    pub fn take(
        brokers: &Brokers,
        known: &BTreeMap<i32, PartitionReader>,
        from_end: bool,
    ) -> KafkaResult<Option<Self>> {
        let count = brokers.partition_count(TIMEOUT)?;
        if count == 0 {
            return Ok(None);
        }
        let firsts = brokers.offsets(count, Offset::Beginning, TIMEOUT)?;
        let ends = brokers.offsets(count, Offset::End, TIMEOUT)?;
        let next = |number: i32| match known.get(&number) {
            Some(partition) => partition.next,
            None if from_end => ends[number as usize],
            None => 0,
        };
        let last_offset = |number: i32| {
            let last_record = known.get(&number).and_then(|partition| partition.origin.last_record);
            (number, last_record.map_or(next(number) - 1, |record| record.offset))
        };
        let wanted = (0..count).map(last_offset).filter(|&(number, offset)| offset >= firsts[number as usize]);
        let mut last_records = brokers.peek(wanted.collect(), &ends)?;
        last_records.retain(|&number, record| record.offset < next(number));
        Ok(Some(Self { cluster: brokers.cluster_id(), firsts, ends, last_records }))
    }

    fn evidence(&self, number: i32, partition: &PartitionReader) -> Evidence {
        let Some(&end) = self.ends.get(number as usize) else { return Evidence::OtherLog };
        match (partition.origin.last_record, self.last_records.get(&number)) {
            (Some(read), Some(found)) if read == *found => Evidence::SameLog,
            (Some(read), Some(found)) if read.offset == found.offset => Evidence::OtherLog,
            (_, None) if partition.next > end => Evidence::OtherLog,
            _ => Evidence::None,
        }
    }

    /// The `known` partitions whose stored offsets belong to another log than that of `topic`, each with the evidence.
    pub fn foreign_partitions(&self, topic: &str, known: &BTreeMap<i32, PartitionReader>) -> BTreeMap<i32, String> {
        let any_has = |evidence| known.iter().any(|(&number, it)| self.evidence(number, it) == evidence);
        let is_same_topic = any_has(Evidence::SameLog);
        let is_other_topic = !is_same_topic && any_has(Evidence::OtherLog);
        let cause = |(&number, partition): (&i32, &PartitionReader)| {
            let origin = &partition.origin;
            let is_other_cluster = origin.cluster.is_some() && self.cluster.is_some() && origin.cluster != self.cluster;
            let cause = if origin.topic != topic {
                format!("it has read the topic `{}`", origin.topic)
            } else if is_other_cluster && !is_same_topic {
                "it has read a topic of another cluster".to_owned()
            } else if is_other_topic || self.evidence(number, partition) == Evidence::OtherLog {
                "the records that it read are not there, as if the topic had been made anew".to_owned()
            } else {
                return None;
            };
            Some((number, cause))
        };
        known.iter().filter_map(cause).collect()
    }
}
