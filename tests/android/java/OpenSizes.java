import java.util.Map;
import java.util.concurrent.CompletableFuture;
import tvmdeploy.runner.Input;
import tvmdeploy.runner.Options;
import tvmdeploy.runner.RunnerException;
import tvmdeploy.runner.RunnerException.Kind;
import tvmdeploy.runner.Session;

/** open.tar computes y = tile(x + trips * shift, copies) with a loop, and some noise. */
public class OpenSizes extends Support {
  private static void setRow(Session session, long trips, long copies) {
    session.input("x").resize(1, 3).set(floats(1, 2, 3));
    session.input("shift").set(floats(10));
    session.input("trips").set(new long[] {trips});
    session.input("copies").set(new long[] {copies, 1});
  }

  private static void stillWorks(Session session) {
    setRow(session, 1, 1);
    session.run();
    same(session.output("y").toFloatArray(), floats(11, 12, 13));
  }

  public static void sizes() {
    try (Session session = open("open.tar", new Options().memoryLimit(1 << 20))) {
      Input x = session.input("x");
      same(x.getShape(), new long[] {-1, 3});
      same(new long[] {x.getMinExtent(0), x.getMaxExtent(0)}, new long[] {1, 64});
      same(session.output("y").getElementCount(), -1L);
      setRow(session, 2, 2);
      session.run();
      same(session.output("y").getActualShape(), new long[] {2, 3});
      same(session.output("y").toFloatArray(), floats(21, 22, 23, 21, 22, 23));

      x.resize(2, 3);
      float[] y = new float[12];
      session.run(Map.of("x", new float[6], "shift", floats(1, 2)), Map.of("y", y));
      same(y, floats(2, 2, 2, 4, 4, 4, 2, 2, 2, 4, 4, 4));

      refused("Axis 0 of 'x'", () -> x.resize(65, 3));
      refused("Give each of its axes", () -> x.resize(6));
      refused("needs 6 elements", () -> x.set(new float[9]));
      refused(IllegalStateException.class, "is open", x::bind);
      session.input("shift").set(floats(1, 2, 3));
      refused(Kind.BAD_INPUT, "'shift'", session::run);
      setRow(session, 1, 1_000_000);
      refused(Kind.BAD_INPUT, "memory limit", session::run);
      stillWorks(session);
    }
  }

  public static void seedsAndInterrupts() {
    try (Session session = open("open.tar")) {
      float[][] noises = new float[2][];
      for (int i = 0; i < 2; i++) {
        session.seed(5);
        stillWorks(session);
        noises[i] = session.output("noise").toFloatArray();
      }
      same(noises[0], noises[1]);

      setRow(session, 1L << 62, 1);
      CompletableFuture<Void> running = CompletableFuture.runAsync(session::run);
      while (!running.isDone()) session.interrupt();
      Throwable failure = running.handle((nothing, thrown) -> thrown.getCause()).join();
      same(((RunnerException) failure).getKind(), Kind.INTERRUPTED);
      stillWorks(session);
    }
  }
}
