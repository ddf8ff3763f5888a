CREATE TABLE windows (k STRING, n BIGINT) WITH (location = 'windows/');
CREATE TABLE changing (k STRING, n BIGINT) WITH (location = 'changing.csv');
CREATE TABLE totals (k STRING, n BIGINT, PRIMARY KEY (k)) WITH (location = 'sqlite://out.db', table = 'totals');
CREATE TABLE piped (k STRING, n BIGINT) WITH (location = 'piped/');
