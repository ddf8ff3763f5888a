//! What the wrappers around DataFusion's functions share.

/// Writes the methods by which a wrapper has the name and the types of the function in its field `0`.
///
/// They are the same in `ScalarUDFImpl` and `AggregateUDFImpl`, which have no trait in common. The caller must import
/// `DataType`, `Signature` and DataFusion's `Result`.
macro_rules! delegate_name_and_types {
    () => {
        fn name(&self) -> &str {
            self.0.name()
        }

        fn signature(&self) -> &Signature {
            self.0.signature()
        }

        fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
            self.0.coerce_types(types)
        }

        fn return_type(&self, types: &[DataType]) -> Result<DataType> {
            self.0.return_type(types)
        }
    };
}

pub(super) use delegate_name_and_types;
