BEGIN;

CREATE TABLE categories (
    id   integer PRIMARY KEY,
    name text NOT NULL
);

CREATE TABLE products (
    id       integer PRIMARY KEY,
    category integer NOT NULL REFERENCES categories,
    name     text NOT NULL,
    cents    integer NOT NULL CHECK (cents >= 0)
);
CREATE INDEX ON products (category);

INSERT INTO categories SELECT n, 'Category ' || n FROM generate_series(1, 20) n;
INSERT INTO products SELECT n, n % 20 + 1, 'Product ' || n, 100 * n FROM generate_series(1, 2000) n;

-- The cache tags to invalidate. A row commits or rolls back with the change that it is for.
CREATE TABLE outbox (
    tag     text NOT NULL,
    xid     xid8 NOT NULL DEFAULT pg_current_xact_id(),
    created timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX ON outbox (xid);

-- Each pair of arguments is a kind of tag and the column that completes it, before and after the change.
CREATE FUNCTION note_row() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO outbox (tag)
    SELECT DISTINCT TG_ARGV[arg] || ':' || (version ->> TG_ARGV[arg + 1])
    FROM generate_series(0, TG_NARGS - 1, 2) arg, unnest(ARRAY[to_jsonb(OLD), to_jsonb(NEW)]) version
    WHERE version IS NOT NULL;
    RETURN NULL;
END $$;

CREATE FUNCTION note_everything() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO outbox (tag) VALUES ('*');
    RETURN NULL;
END $$;

CREATE TRIGGER changed AFTER INSERT OR UPDATE OR DELETE ON products
    FOR EACH ROW EXECUTE FUNCTION note_row('product', 'id', 'listing', 'category');
CREATE TRIGGER changed AFTER INSERT OR UPDATE OR DELETE ON categories
    FOR EACH ROW EXECUTE FUNCTION note_row('category', 'id');
-- Truncating the categories has to cascade to here.
CREATE TRIGGER emptied AFTER TRUNCATE ON products EXECUTE FUNCTION note_everything();

COMMIT;
