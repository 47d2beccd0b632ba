// Run with DATABASE_URL set. Each driver adds products, which the test then looks for in the history.
import assert from "node:assert/strict";
import pg from "pg";
import Cursor from "pg-cursor";
import postgres from "postgres";

const client = new pg.Client(process.env.DATABASE_URL);
const notices = [];
client.on("notice", (notice) => notices.push(notice.message));
await client.connect();
for (const id of [10, 11]) {
  const added = await client.query({ name: "add", text: "INSERT INTO products VALUES ($1, $2) RETURNING id", values: [id, "pg"] });
  assert.deepEqual(added.rows, [{ id }]);
}
assert.equal(notices.filter((text) => text.startsWith("undodb handle")).length, 2);
await assert.rejects(client.query("DELETE FROM loose"), { code: "UD004" });
await assert.rejects(client.query({ name: "bad", text: "SELECT nothing" }), { code: "42703" });
const cursor = client.query(new Cursor("SELECT id FROM products ORDER BY id"));
assert.deepEqual([(await cursor.read(3)).length, (await cursor.read(3)).length], [3, 2]);
await cursor.close();
assert.equal((await client.query("SELECT 1; SELECT 2")).length, 2);
await client.end();

const sql = postgres(process.env.DATABASE_URL, { onnotice() {}, max: 2 });
await sql.begin((inside) => [20, 21].map((id) => inside`INSERT INTO products VALUES (${id}, ${"postgres.js"})`));
await assert.rejects(sql.begin((inside) => [22, 22].map((id) => inside`INSERT INTO products VALUES (${id}, 'Lost')`)), { code: "23505" });
await assert.rejects(sql`DELETE FROM loose`, { code: "UD004" });
const sizes = [];
await sql`SELECT id FROM products WHERE id > ${0}`.cursor(4, (rows) => sizes.push(rows.length));
assert.deepEqual(sizes, [4, 3]);
const heard = new Promise((resolve) => sql.listen("news", resolve, () => sql.notify("news", "hello")));
assert.equal(await heard, "hello");
await sql.end();
