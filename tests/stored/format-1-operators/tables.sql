CREATE TABLE rows (query STRING, value STRING) WITH (location = 'rows/', format = 'json');
CREATE TABLE results (query STRING, value STRING) WITH (location = 'results/', format = 'json');
CREATE TABLE parted (n BIGINT) PARTITIONED BY (k STRING) WITH (location = 'parted/', format = 'parquet');
CREATE TABLE object_rows (k STRING, n BIGINT) WITH (location = 's3://b/rows/', format = 'csv');
CREATE TABLE object_totals (k STRING, n BIGINT) WITH (location = 's3://b/totals/', format = 'csv');
