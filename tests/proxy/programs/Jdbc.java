// Run with a JDBC URL, and with assertions on. It adds products, which the test then looks for in the history.
import java.io.StringReader;
import java.sql.*;
import org.postgresql.PGConnection;

public class Jdbc {
    public static void main(String[] arguments) throws Exception {
        try (Connection conn = DriverManager.getConnection(arguments[0])) {
            PreparedStatement add = conn.prepareStatement("INSERT INTO products VALUES (?, 'jdbc')");
            // Past the point where the driver names the statement, and turns to binary formats.
            for (int id = 10; id < 17; id++) {
                add.setInt(1, id);
                assert add.executeUpdate() == 1;
                assert add.getWarnings().getMessage().startsWith("undodb handle");
            }
            for (int id = 17; id < 20; id++) {
                add.setInt(1, id);
                add.addBatch();
            }
            assert add.executeBatch().length == 3;
            try {
                conn.createStatement().execute("DELETE FROM loose");
                assert false;
            } catch (SQLException held) {
                assert held.getSQLState().equals("UD004");
            }
            conn.setAutoCommit(false);
            conn.unwrap(PGConnection.class).getCopyAPI().copyIn("COPY products FROM STDIN", new StringReader("20\tjdbc\n"));
            Statement paged = conn.createStatement();
            paged.setFetchSize(4);
            int count = 0;
            for (ResultSet rows = paged.executeQuery("SELECT * FROM products"); rows.next(); ) count++;
            assert count == 14;
            assert conn.getMetaData().getColumns(null, "public", "products", "name").next();
            conn.commit();
        }
    }
}
