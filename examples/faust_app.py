"""Run pagecast and an agent of your own in one Faust app.

BROKER=localhost:9092 TOPIC=views NAME=pagecast python examples/faust_app.py worker
"""

import os

import faust

import pagecast

broker_address = os.environ.get("BROKER", "localhost:9092")
input_topic = os.environ.get("TOPIC", "views")
name = os.environ.get("NAME", "pagecast")

app = faust.App(f"{name}.shop", broker=f"kafka://{broker_address}", web_enabled=False)
pagecast.mount(app, input_topic, name=name, step="1m")


@app.agent(app.topic(f"{name}.alerts", key_serializer="raw", value_serializer="json"))
async def print_alerts(alerts):
    """Print the summary of each alert that pagecast publishes."""
    async for alert in alerts:
        print(alert["summary"], flush=True)


if __name__ == "__main__":
    app.main()
