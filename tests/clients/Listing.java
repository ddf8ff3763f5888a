import java.sql.*;

/** Asks what a BI tool asks. */
public class Listing {
    public static void main(String[] arguments) throws SQLException {
        String url = "jdbc:postgresql://" + arguments[0] + "/weir";
        try (Connection connection = DriverManager.getConnection(url, "analyst", "analyst-word")) {
            DatabaseMetaData catalog = connection.getMetaData();
            for (ResultSet it = catalog.getTables(null, null, "%", new String[] {"TABLE", "VIEW"}); it.next(); ) {
                System.out.println(it.getString("TABLE_SCHEM") + "." + it.getString("TABLE_NAME") + " " + it.getString("TABLE_TYPE"));
            }
            for (ResultSet it = catalog.getColumns(null, "public", "items", "%"); it.next(); ) {
                System.out.println(it.getString("COLUMN_NAME") + " " + it.getString("TYPE_NAME"));
            }
            // The driver asks for binary rows once a statement has run five times.
            PreparedStatement query = connection.prepareStatement("SELECT item, price, at FROM \"public\".\"sales\" WHERE id = ?");
            for (int round = 0; round < 7; round++) {
                query.setLong(1, 7);
                for (ResultSet it = query.executeQuery(); it.next(); ) {
                    System.out.println(it.getString(1) + " " + it.getBigDecimal(2) + " " + it.getTimestamp(3).toInstant());
                }
            }
            connection.setAutoCommit(false);
            Statement cursor = connection.createStatement();
            cursor.setFetchSize(10);
            int count = 0;
            for (ResultSet it = cursor.executeQuery("SELECT explode(sequence(1, 25))"); it.next(); ) count++;
            System.out.println(count);
        }
    }
}
